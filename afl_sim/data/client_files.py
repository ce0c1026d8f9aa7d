"""Formats that hold arrays client by client: LEAF's JSON, TFF's HDF5, and an `.npz` for each."""

import dataclasses
import json
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from afl_sim.base import cells, errors, tables
from afl_sim.data import folders, npz_files, text
from afl_sim.data.cache import Arrays, cached
from afl_sim.data.dataset import Dataset, Notes, encode, from_arrays, naming, with_test_clients
from afl_sim.data.options import Options

Held = tuple[str, np.ndarray, np.ndarray | None]  # a client's name, x and y


def read_clients(path: pathlib.Path, files: folders.Files, kind: str, options: Options) -> Dataset:
    def gather() -> Arrays:
        train, test = ([f for f in files if files[f] == split] for split in ("train", "test"))
        return _joined("train", train, kind, options) | _joined("test", test, kind, options)

    settings = options.label_column, options.text_column, str(options.floats)
    arrays, notes = cached(list(files), settings, gather), Notes()
    with naming(path):
        is_text = arrays["x_train"].dtype == object
        dataset = (_of_texts if is_text else _of_numbers)(arrays, options, notes)
    return dataclasses.replace(dataset, notes=[*dataset.notes, *notes.lines])


def read_leaf(path: pathlib.Path, options: Options) -> Iterator[Held]:
    def compact(record: dict[str, Any]) -> Any:
        """While the file is parsed, as Python's numbers take eight times the memory."""
        if not isinstance(x := record.get("x"), list) or "y" not in record:
            return record
        if any(isinstance(label, dict) for label in record["y"][:1]):
            problem = "LEAF's Reddit is not read. Save its texts as a table."
            raise errors.InputError(f"{path}: {problem}")
        if x and isinstance(x[0], str) and x[0].lower().endswith((".jpg", ".png")):
            raise errors.InputError(f"{path}: LEAF's CelebA only names its images. Use an .npz.")
        if x and isinstance(x[0], list) and len(x[0]) in (5, 6) and isinstance(x[0][4], str):
            x = [tweet[4] for tweet in x]  # Sent140
        return _array(x, options), _array(record["y"], None)

    with errors.reading(path, "LEAF's JSON"):
        tables.refuse_size(path, path.stat().st_size)
        content = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=compact)
        if not isinstance(content, dict) or not isinstance(content.get("user_data"), dict):
            raise ValueError("it has no user_data")
        users = content["user_data"]
        listed = list(map(str, content.get("users") or users))
        if odd := set(listed) ^ set(users):
            raise ValueError(f"{min(odd)!r} is in only one of users and user_data")
        for name in listed:
            if not isinstance(users[name], tuple):
                raise ValueError(f"the user {name!r} has no lists x and y")
            yield name, users[name][0], users[name][1]


def read_hdf5(path: pathlib.Path, options: Options) -> Iterator[Held]:
    import h5py

    with errors.reading(path, "TensorFlow Federated's HDF5"), h5py.File(path, "r") as file:
        if "examples" not in file:
            raise ValueError("it has no group named examples")
        total, label = 0, str(options.label_column).strip().lower()
        usual = ["pixels", "image", "x", "snippets"]
        wanted = [options.text_column] if options.text_column else usual
        for name, group in file["examples"].items():
            keys = {key.lower(): key for key in group}
            others = [key for key in keys if key != label and "label" not in key]
            inputs = next((key for key in wanted if key in keys), None)
            inputs = inputs or (others[0] if len(others) == 1 and not options.text_column else None)
            if inputs is None:
                raise ValueError(f"{name!r} has {', '.join(keys)}, and none of {', '.join(wanted)}")
            x = group[keys[inputs]]
            errors.check_size(path, total := total + 2 * x.nbytes)
            y_key = "y" if label == "label" and label not in keys else label
            x, y = _values(x), _values(group[keys[y_key]]) if y_key in keys else None
            if y is None and x.dtype != object:
                raise ValueError(f"{name!r} has no {label}, only {', '.join(keys)}")
            yield name, _array(x, options), y


def _values(stored: Any) -> Any:
    if stored.dtype.kind not in "OS":
        return stored[()]
    return np.array([text.strip() for text in stored.asstr("utf-8")[()]], object)


def read_npz(path: pathlib.Path, options: Options) -> Iterator[Held]:
    with npz_files.opened(path) as (file, keys):
        if "data" in keys and "x" not in keys:
            raise errors.InputError(
                f"{path}: holds a pickle, as PFLlib writes it, which can run any code. If you "
                "trust the files, convert each: np.savez(new, **np.load(old, "
                "allow_pickle=True)['data'].item())"
            )
        if keys.keys() != {"x", "y"}:
            raise ValueError(f"it needs the arrays x and y only, and has {', '.join(keys)}")
        yield path.stem, _array(file[keys["x"]], options), file[keys["y"]]


def _array(values: Any, options: Options | None) -> np.ndarray:
    """With `options`, floats get the type of the features."""
    if len(values) and isinstance(values[0], str):
        return np.array(values, object)
    array = np.asarray(values)
    return array.astype(options.floats) if options and array.dtype == np.float64 else array


def _joined(split: str, files: list[pathlib.Path], kind: str, options: Options) -> Arrays:
    read = {folders.LEAF: read_leaf, folders.HDF5: read_hdf5, folders.NPZ: read_npz}[kind]
    held, total, seen = list[Held](), 0, dict[str, pathlib.Path]()
    for path in files:
        for name, x, y in read(path, options):
            if kind == folders.HDF5 and seen.setdefault(name, path) != path:
                raise errors.InputError(
                    f"{path} and {seen[name].name} both have the client {name!r}, and so are two "
                    "datasets. Give each a folder of its own."
                )
            if y is not None and len(x) != len(y):
                raise errors.InputError(f"{path}: {name!r} has {len(x):,} x, but {len(y):,} y.")
            if len(x) and held and x.shape[1:] != held[0][1].shape[1:]:
                raise errors.InputError(
                    f"{path}: the examples of {name!r} have the shape {x.shape[1:]}, and those of "
                    f"{held[0][0]!r} have {held[0][1].shape[1:]}."
                )
            errors.check_size(path, total := total + 2 * x.nbytes)
            held += [(cells.whole(name), x, y)] * bool(len(x))
    if not held:
        raise errors.InputError(f"{files[0].parent}: has no {split} example.")
    names, xs, ys = zip(*held, strict=True)
    # A client whose JSON happens to hold whole numbers only must not widen all others.
    floats = {x.dtype for x in xs if x.dtype.kind == "f"}
    with errors.reading(files[0].parent, "examples of one kind"):
        arrays = {"x": np.concatenate(xs, dtype=np.result_type(*floats) if floats else None)}
        arrays |= {} if ys[0] is None else {"y": np.concatenate(ys)}
    arrays["client"] = np.repeat(np.array(names, object), list(map(len, xs)))
    return {f"{key}_{split}": array for key, array in arrays.items()}


def _of_numbers(arrays: Arrays, options: Options, notes: Notes) -> Dataset:
    if options.text_column:
        raise errors.InputError("holds numbers, but data.text_column is set.")
    y, names = np.concatenate([arrays["y_train"], arrays["y_test"]]), None
    y = y[:, 0] if y.shape[1:] == (1,) and not options.numeric_labels else y
    is_whole = y.dtype.kind in "biuf" and not (y % 1).any() and not options.numeric_labels
    if y.ndim == 1 and (is_whole or y.dtype.kind in "OUS"):
        y, names = encode(y.astype(float) if is_whole else y)
    x_train, x_test, owners = arrays["x_train"], arrays["x_test"], arrays["client_train"]
    y_train, y_test = np.split(y, [len(x_train)])
    dataset = from_arrays(x_train, y_train, x_test, y_test, owners, floats=options.floats)
    dataset = dataclasses.replace(dataset, class_names=names or dataset.class_names)
    tested = set(arrays["client_test"])
    is_count = tested == set(map(str, range(len(tested))))
    if is_count and 2 * len(tested) < len(dataset.client_names or ()):  # as in TFF's CIFAR-100
        notes.add("The test clients are numbered on their own, so examples are dealt by class.")
        return dataset
    return with_test_clients(dataset, arrays["client_test"], notes)


def _of_texts(arrays: Arrays, options: Options, notes: Notes) -> Dataset:
    keys = [key for key in ("x", "client", "y") if f"{key}_train" in arrays]
    texts, owners, *y = (np.concatenate([arrays[f"{k}_train"], arrays[f"{k}_test"]]) for k in keys)
    test = np.arange(len(texts)) >= len(arrays["x_train"])
    if not y or not options.label_column:
        return text.as_dataset(texts, None, test, owners, options, notes)[0]
    if text.are_next_characters(texts, y[0]):
        return text.as_dataset(texts, y[0], test, owners, options, notes)[0]
    import pandas as pd

    from afl_sim.data.tabular.examples import from_table

    split = np.where(test, "test", "train")
    rows = {"text": texts, "label": y[0], "client": owners, "split": split}
    roles: dict[str, Any] = {f"{role}_column": role for role in rows} | {"reference": None}
    return from_table(pd.DataFrame(rows), dataclasses.replace(options, **roles))
