"""Formats that hold arrays client by client: LEAF's JSON, TFF's HDF5, and an `.npz` for each."""

import dataclasses
import json
import pathlib
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from afl_sim.base import errors, tables
from afl_sim.data import text
from afl_sim.data.cache import Arrays, cached
from afl_sim.data.csv_files import Options
from afl_sim.data.dataset import (
    Dataset,
    Notes,
    check_size,
    encode,
    from_arrays,
    naming,
    with_test_clients,
)

MAX_JSON_BYTES = 2_000_000_000

Held = tuple[str, np.ndarray, np.ndarray | None]  # a client's name, x and y
Reader = Callable[[pathlib.Path, Options], Iterator[Held]]


def read_clients(
    folder: pathlib.Path, splits: dict[str, list[pathlib.Path]], read: Reader, options: Options
) -> Dataset:
    def gather() -> Arrays:
        return {
            k: v
            for name, files in splits.items()
            for k, v in _joined(name, files, read, options).items()
        }

    settings = options.label_column, options.text_column, str(options.floats)
    arrays, notes = cached([*splits["train"], *splits["test"]], settings, gather), Notes()
    with naming(folder):
        is_text = arrays["x_train"].dtype == object
        dataset = (_of_texts if is_text else _of_numbers)(arrays, options, notes)
    return dataclasses.replace(dataset, notes=notes.lines)


def read_leaf(path: pathlib.Path, options: Options) -> Iterator[Held]:
    def compact(record: dict[str, Any]) -> Any:
        """While the file is parsed, as Python's numbers take eight times the memory."""
        is_user = isinstance(record.get("x"), list) and "y" in record
        return (_array(record["x"], options), _array(record["y"], None)) if is_user else record

    with errors.reading(path, "LEAF's JSON"):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise errors.InputError(
                f"{path}: a JSON file may have at most {MAX_JSON_BYTES:,} bytes."
            )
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
        for name, group in file["examples"].items():
            keys = {key.lower(): key for key in group}
            wanted = (
                [options.text_column]
                if options.text_column
                else ["pixels", "image", "x", "snippets"]
            )
            others = [key for key in keys if key != label and "label" not in key]
            inputs = next((key for key in wanted if key in keys), None)
            inputs = inputs or (others[0] if len(others) == 1 and not options.text_column else None)
            if inputs is None:
                raise ValueError(f"{name!r} has {', '.join(keys)}, and none of {', '.join(wanted)}")
            x = group[keys[inputs]]
            check_size(path, total := total + 2 * x.nbytes)
            if h5py.check_string_dtype(x.dtype):
                if label in keys and not options.text_column:
                    raise ValueError(
                        "it has texts with labels. Only next-token prediction is offered, with "
                        f"data.text_column={inputs}"
                    )
                yield name, np.array([own.strip() for own in x.asstr("utf-8")[()]], object), None
                continue
            if (own_label := "y" if label == "label" and label not in keys else label) not in keys:
                raise ValueError(f"{name!r} has no {label}, only {', '.join(keys)}")
            y = group[keys[own_label]]
            y = y.asstr("utf-8") if h5py.check_string_dtype(y.dtype) else y
            yield name, _array(x[()], options), y[()]


def read_npz(path: pathlib.Path, options: Options) -> Iterator[Held]:
    with errors.reading(path, "an .npz archive of plain arrays"):
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file.files}
            if "data" in keys and "x" not in keys:
                raise errors.InputError(
                    f"{path}: holds a pickle, as PFLlib writes it, which can run any code. If "
                    "you trust the files, convert each: np.savez(new, **np.load(old, "
                    "allow_pickle=True)['data'].item())"
                )
            if not {"x", "y"} <= keys.keys():
                raise ValueError(f"it needs the arrays x and y, and has {', '.join(keys)}")
            if len(keys) > 2:
                raise ValueError(f"it may hold x and y only, and has {', '.join(keys)}")
            yield path.stem, _array(file[keys["x"]], options), file[keys["y"]]


def _array(values: Any, options: Options | None) -> np.ndarray:
    """With `options`, floats get the type of the features."""
    if len(values) and isinstance(values[0], str):
        return np.array(values, object)
    array = np.asarray(values)
    is_wide = options is not None and array.dtype == np.float64
    return array.astype(options.floats) if options and is_wide else array


def _joined(split: str, files: list[pathlib.Path], read: Reader, options: Options) -> Arrays:
    held: list[Held] = []
    total = 0
    for path in files:
        for name, x, y in read(path, options):
            if y is not None and len(x) != len(y):
                raise errors.InputError(f"{path}: {name!r} has {len(x):,} x, but {len(y):,} y.")
            if len(x) and held and x.shape[1:] != held[0][1].shape[1:]:
                raise errors.InputError(
                    f"{path}: the examples of {name!r} have the shape {x.shape[1:]}, and those of "
                    f"{held[0][0]!r} have {held[0][1].shape[1:]}."
                )
            check_size(path, total := total + 2 * x.nbytes)
            held += [(tables.whole(name), x, y)] * bool(len(x))
    if not held:
        raise errors.InputError(f"{files[0].parent}: has no {split} example.")
    names, xs, ys = zip(*held, strict=True)
    # A client whose JSON happens to hold whole numbers only must not widen all others.
    has_floats = any(x.dtype.kind == "f" for x in xs)
    floats = {x.dtype for x in xs if x.dtype.kind == "f"}
    with errors.reading(files[0].parent, "examples of one kind"):
        arrays = {"x": np.concatenate(xs, dtype=np.result_type(*floats) if has_floats else None)}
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
    x_train, x_test = (arrays[key] for key in ("x_train", "x_test"))
    y_train, y_test = np.split(y, [len(x_train)])
    dataset = from_arrays(
        x_train, y_train, x_test, y_test, arrays["client_train"], floats=options.floats
    )
    dataset = dataclasses.replace(dataset, class_names=names or dataset.class_names)
    return with_test_clients(dataset, arrays["client_test"], notes)


def _of_texts(arrays: Arrays, options: Options, notes: Notes) -> Dataset:
    """Where each text comes with its next character, as in LEAF, only that one counts."""
    texts, owners = (
        np.concatenate([arrays[f"{k}_train"], arrays[f"{k}_test"]]) for k in ("x", "client")
    )
    test, length = np.arange(len(texts)) >= len(arrays["x_train"]), options.sequence_length
    if has_next := "y_train" in arrays:
        nexts = np.concatenate([arrays["y_train"], arrays["y_test"]])
        if nexts.dtype != object or set(map(len, nexts)) != {1} or len(set(map(len, texts))) > 1:
            raise errors.InputError("texts as x need one length, and their next characters as y.")
        texts, length = texts + nexts, length if options.tokenize else len(texts[0])
    dataset = text.as_dataset(
        text.tokenized(list(texts), options.tokenize), test, owners, length, notes
    )
    if has_next and not options.tokenize:
        dataset.train["y"][:, :-1] = dataset.test["y"][:, :-1] = text.PADDING_LABEL
        notes.add("Only the last prediction of each piece counts.")
    return dataset
