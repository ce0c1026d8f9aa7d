"""Datasets in users' files and folders."""

import dataclasses
import pathlib
from typing import Any

import numpy as np

from afl_sim.base import errors, tables
from afl_sim.data import client_files, folders
from afl_sim.data.dataset import Dataset, check_splits, naming
from afl_sim.data.idx_files import read_idx_folder
from afl_sim.data.npz_files import read_npz
from afl_sim.data.options import Options


def read(path: tables.Path, **options: Any) -> Dataset:
    """Reads [any format](data.md#your-own-files). The result's `notes` say what was chosen.

    Args:
        path: the folder or file.
        options: the settings of `data` that concern reading, such as `label_column` or `missing`,
            with `seed` for the split. `tokenize` is `texts -> lists of ids`, in place of
            characters. `numeric_labels=True` keeps labels that are numbers as they are, for
            regression. With False, an `.npz` may also spell its classes as -1 and 1, as one-hot
            rows, or in the shape (n, 1). Without an `image_size`, `prepare_image` takes each
            of PIL's images in RGB, and gives its bytes in the shape (height, width, 3).
    """
    given, path = Options(**options), pathlib.Path(path).expanduser()
    if not path.exists():
        raise errors.InputError(f"{path}: there is no such file or folder.")
    kind, files = folders.survey(path)
    if kind == folders.TABLE:
        from afl_sim.data.tabular.examples import from_table

        dataset = from_table(path, given)
        if given.image_size and not (dataset.encoding and "side" in dataset.encoding["columns"][0]):
            raise errors.ArgumentError("image_size", f"is set, but {path} has no column of images.")
        return dataset if given.numeric_labels else _with_known_classes(dataset, path, given)
    if given.image_size and kind != folders.IMAGES:
        raise errors.ArgumentError("image_size", f"is set, but {path} holds arrays.")
    if files:
        dataset = client_files.read_clients(path, files, kind, given)
    elif given.text_column:
        raise errors.ArgumentError("text_column", f"is set, but {path} holds arrays.")
    elif kind == folders.IMAGES:
        from afl_sim.data.images import read_images

        dataset = read_images(path, given)
    elif kind == folders.IDX:
        dataset = read_idx_folder(path)
    else:
        dataset = read_npz(path, given.numeric_labels is False, given.floats)
    if given.numeric_labels is False or kind == folders.IMAGES:  # else numbers may be amounts
        dataset = _with_known_classes(dataset, path, given)
    if given.reference is None:
        return dataset
    public = read(given.reference, **options | {"reference": None, "unseen_classes": True})
    with naming(given.reference):
        check_splits(public.train, dataset.test)
    reference = public.train
    if kind == folders.IMAGES and public.class_names:  # a label of another class is -1
        codes = {name: code for code, name in enumerate(dataset.class_names or ())}
        labels = np.array([codes.get(name, -1) for name in public.class_names])
        reference = {**reference, "y": labels[reference["y"]]}
    return dataclasses.replace(dataset, reference=reference)


def _with_known_classes(dataset: Dataset, path: pathlib.Path, options: Options) -> Dataset:
    """No model can learn a class that only test examples have, so it is often a slip."""
    y, names = dataset.test["y"], dataset.class_names
    if not names or y.ndim > 1 or dataset.is_text:
        return dataset
    if not len(unseen := np.setdiff1d(y, dataset.train["y"])):
        return dataset
    shown = ", ".join(repr(names[label]) for label in unseen)
    problem = f"Some test examples have a class that no training example has: {shown:.200}."
    if dataset.is_split_drawn or options.unseen_classes:
        return dataclasses.replace(dataset, notes=[*dataset.notes, problem])
    advice = "Mend the labels or, if that is meant, set data.unseen_classes."
    amounts = " For amounts, set model.loss=mse." * all(map(str.isdecimal, names))
    raise errors.InputError(f"{path}: {problem} {advice}{amounts}")


def is_table(path: tables.Path | None) -> bool:
    """Whether `read` takes it for rows and columns."""
    return bool(path) and _kind(path) == folders.TABLE


def may_draw_split(path: tables.Path) -> bool:
    """Whether what `read` gives may depend on the seed."""
    return _kind(path) in (folders.TABLE, folders.IMAGES)


def _kind(path: tables.Path | None) -> str:
    return folders.survey(pathlib.Path(str(path)).expanduser())[0]
