"""A dataset from an `.npz` archive of arrays, or from a folder of `.npy` files."""

import contextlib
import dataclasses
import pathlib
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from afl_sim.base import cells, errors
from afl_sim.data import mapped
from afl_sim.data.dataset import (
    Dataset,
    Notes,
    check_splits,
    from_arrays,
    naming,
    with_test_clients,
)

_REQUIRED = ["x_train", "y_train", "x_test", "y_test"]


class _Folder:
    """Gives `.npy` files as an archive gives its arrays. Only the inputs may stay mapped."""

    def __init__(self, path: pathlib.Path) -> None:
        arrays = (file for file in sorted(path.iterdir()) if file.suffix.lower() == ".npy")
        self._paths = {file.stem: file for file in arrays if not file.name.startswith(".")}
        self.files = list(self._paths)

    def __getitem__(self, name: str) -> Any:
        path = self._paths[name]
        if name.lower() in ("x_train", "x_test"):
            return mapped.load(path)
        with errors.reading(path, "an .npy file of a plain array"):
            errors.check_size(path, path.stat().st_size)
            return np.array(np.lib.format.open_memmap(path, "r"))


@contextlib.contextmanager
def opened(path: pathlib.Path) -> Iterator[tuple[Any, dict[str, str]]]:
    """The archive, and its arrays' names by their lower case."""
    if path.is_dir():
        folder = _Folder(path)
        yield folder, {key.lower(): key for key in folder.files}
        return
    with errors.reading(path, "an .npz archive of plain arrays"):
        with zipfile.ZipFile(path) as archive:
            errors.check_size(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            yield file, {key.lower(): key for key in file.files}


def read_npz(path: pathlib.Path, as_classes: bool, floats: Any) -> Dataset:
    """`as_classes` also takes other spellings of class labels than whole numbers from 0."""
    notes = Notes()
    with opened(path) as (file, keys):
        if missing := [key for key in _REQUIRED if key not in keys]:
            raise errors.InputError(f"{path}: no array {missing[0]!r}, only {file.files}.")
        if "client_train" in keys and "client" not in keys:
            keys["client"] = keys.pop("client_train")
        arrays = {key: file[keys.pop(key)] for key in [*_REQUIRED, "client"] if key in keys}
        owners = file[keys.pop("client_test")] if "client_test" in keys else None
        further = _further_arrays(file, keys, arrays)
    if keys:
        notes.warn(
            f"{path}: the arrays {', '.join(keys.values()):.200} are not used. A further array "
            "needs numbers for each example, as both NAME_train and NAME_test."
        )
    class_names = _to_classes(arrays, notes) if as_classes else None
    with naming(path):
        dataset = from_arrays(**arrays, floats=floats)
        if owners is not None:
            if "client" not in arrays or owners.shape != (len(dataset.test["y"]),):
                raise errors.InputError("client_test needs client, and one for each test example.")
            dataset = with_test_clients(dataset, owners, notes)
        if marks := [name for name in dataset.client_names or () if name.lower() in cells.MISSING]:
            raise errors.InputError(f"the client {marks[0]!r} is a missing value, unless renamed.")
        if marks := [name for name in dataset.class_names or () if name.lower() in cells.MISSING]:
            raise errors.InputError(
                f"the label {marks[0]!r} is a missing value. Remove those examples, or rename the "
                "class if it is one."
            )
    return dataclasses.replace(
        dataset,
        train={**dataset.train, **{name: pair[0] for name, pair in further.items()}},
        test={**dataset.test, **{name: pair[1] for name, pair in further.items()}},
        class_names=class_names or dataset.class_names,
        notes=notes.lines,
    )


def _further_arrays(
    file: Any, keys: dict[str, str], arrays: dict[str, np.ndarray]
) -> dict[str, list[np.ndarray]]:
    """Each pair that could be part of a batch, which is then taken out of `keys`."""
    further = {}
    for name in sorted(key.removesuffix("_train") for key in keys if key.endswith("_train")):
        try:
            train, test = pair = [file[keys[f"{name}_{split}"]] for split in ("train", "test")]
            check_splits({"y": arrays["y_train"], name: train}, {"y": arrays["y_test"], name: test})
        except (KeyError, ValueError):
            continue
        further[name] = pair
        del keys[f"{name}_train"], keys[f"{name}_test"]
    return further


def _to_classes(arrays: dict[str, np.ndarray], notes: Notes) -> list[str] | None:
    """Rewrites the labels in `arrays`, and gives the classes' names if they are not their codes."""
    train, test = arrays["y_train"], arrays["y_test"]
    if train.shape[1:] != test.shape[1:] or not (train.size and train.ndim and test.ndim):
        return None
    y, names = np.concatenate([train, test]), None
    if y.shape[1:] == (1,):
        y = y[:, 0]
        notes.add("Labels of the shape (n, 1) were taken as (n,).")
    numeric = y.dtype.kind in "biuf"
    if numeric and y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        names, y = [str(label) for label in range(y.shape[1])], y.argmax(axis=1)
        notes.add(f"One-hot labels were taken as {len(names):,} classes.")
    if numeric and y.size and y.min() == -1 and np.isin(y, (-1, 1)).all():
        names, y = ["-1", "1"] if y.ndim == 1 else None, (y > 0).astype(np.int32)
        notes.add("The labels -1 and 1 were taken as 0 and 1.")
    arrays["y_train"], arrays["y_test"] = np.split(y, [len(train)])
    return names
