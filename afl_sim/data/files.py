"""Datasets in users' files: a folder of IDX files, an `.npz`, or a CSV."""

import pathlib

import jax
import numpy as np

from afl_sim.base import errors, tables
from afl_sim.data import csv_files
from afl_sim.data.dataset import Dataset
from afl_sim.data.idx_files import read_idx_folder
from afl_sim.data.npz_files import read_npz

READER_VERSION = 2
VERSION = errors.whole(1, READER_VERSION)
TEST_FRACTION = errors.number(0, 0.99, above=True)
MISSING = errors.one_of(["mean", "drop"])
COLUMNS = errors.Accepts(
    "a column's name, or a list of names",
    lambda v: all(
        isinstance(name, str) and name.strip() for name in (v if type(v) in (list, tuple) else [v])
    ),
)


def read(
    path: tables.Path,
    *,
    label_column: csv_files.Names = "label",
    client_column: str = "client",
    split_column: str = "split",
    test_fraction: float = 0.2,
    numeric_labels: bool | None = None,
    seed: int = 0,
    ignore_columns: csv_files.Names | None = None,
    missing: str | None = None,
    reader_version: int = READER_VERSION,
) -> Dataset:
    """Reads a folder of IDX files, an `.npz` or a CSV. The result's `notes` say what was chosen.

    Args:
        path: the folder or file.
        label_column, client_column, split_column: of a CSV, whose other columns are features.
            The last two may be absent as long as they have their default names. Several label
            columns give each example a vector of numbers.
        test_fraction: the share of a CSV's rows held out, if there is no split column.
        numeric_labels: True keeps labels that are numbers as they are, for regression. With
            False, each distinct whole number in a CSV is a class, and so are the labels -1 and 1,
            one-hot rows, and labels of the shape (n, 1) in an `.npz`. None is False for a CSV,
            and True for an `.npz`.
        seed: of a CSV's split.
        ignore_columns: those of a CSV that are no features.
        missing: for a CSV's missing values. None refuses them, `mean` fills in the mean of the
            training rows, and `drop` leaves their rows out.
        reader_version: 1 reads a file as afl_sim 0.2.0 did.
    """
    VERSION.check(reader_version=reader_version)
    path = pathlib.Path(path)
    if path.is_dir():
        return read_idx_folder(path)
    if not path.exists():
        raise errors.InputError(f"{path}: there is no such file or folder.")
    floats = jax.dtypes.canonicalize_dtype(float) if reader_version > 1 else np.float32
    if path.suffix.lower() == ".npz":
        return read_npz(path, numeric_labels is False, reader_version, floats)
    TEST_FRACTION.check(test_fraction=test_fraction)
    (MISSING | errors.NONE).check(missing=missing)
    (COLUMNS | errors.NONE).check(ignore_columns=ignore_columns)
    if not label_column or not COLUMNS.test(label_column):
        raise errors.ArgumentError("label_column", f"must be {COLUMNS.words}.")
    columns = label_column, client_column, split_column
    split = test_fraction, bool(numeric_labels), seed
    return csv_files.read_csv(
        path, csv_files.Options(*columns, *split, ignore_columns, missing, reader_version, floats)
    )


def is_table(path: tables.Path | None) -> bool:
    """Whether `read` takes it for a CSV."""
    file = pathlib.Path(path or ".").expanduser()
    return not file.is_dir() and file.suffix.lower() != ".npz"
