"""Datasets in users' files: a folder of IDX files, an `.npz`, or a CSV."""

import contextlib
import dataclasses
import gzip
import math
import pathlib
import struct
import zipfile
from collections.abc import Iterator

import numpy as np

from afl_sim.base import errors, tables
from afl_sim.base.seeding import Stream
from afl_sim.data.dataset import Dataset, check_size, encode, from_arrays

TEST_FRACTION = errors.number(0, 0.99, above=True)
IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def read(
    path: tables.Path,
    *,
    label_column: str = "label",
    client_column: str = "client",
    split_column: str = "split",
    test_fraction: float = 0.2,
    numeric_labels: bool = False,
    seed: int = 0,
) -> Dataset:
    """Reads a folder of IDX files, an `.npz` or a CSV. The other arguments are for a CSV.

    Args:
        path: the folder or file.
        label_column, client_column, split_column: all other columns are features. The last two
            may be absent as long as they have their default names.
        test_fraction: the share of rows held out, if there is no split column.
        numeric_labels: keeps labels that are numbers as they are, for regression. Otherwise
            each distinct label is a class.
        seed: of the split.
    """
    path = pathlib.Path(path)
    if path.is_dir():
        return read_idx_folder(path)
    if not path.exists():
        raise errors.InputError(f"{path}: there is no such file or folder.")
    if path.suffix.lower() == ".npz":
        return _read_npz(path)
    TEST_FRACTION.check(test_fraction=test_fraction)
    label, client, split = (c.strip().lower() for c in (label_column, client_column, split_column))
    table = tables.read(path, sorted({label} | ({client, split} - {"client", "split"})))
    x = _features(table, {label, client, split})
    y, class_names = _labels(table, label, numeric_labels)
    if split in table.columns:
        test = table.choice(split, ["train", "test"]) == 1
    else:
        test = Stream.SPLIT.rng(seed).permutation(len(y)) < max(1, round(test_fraction * len(y)))
    if test.all() or not test.any():
        raise errors.InputError(f"{path}: needs at least one train row and one test row.")
    clients = None
    if client in table.columns:
        if split not in table.columns:
            # Holding out all of a client's rows would silently shrink the population.
            _, first, codes = np.unique(table.text(client), return_index=True, return_inverse=True)
            test[first[np.bincount(codes, ~test) == 0]] = False
        training = tables.Table(path, {client: table.columns[client][~test]}, table.rows[~test])
        clients = _names(training, client)
    with _naming(path):
        dataset = from_arrays(x[~test], y[~test], x[test], y[test], clients)
    return dataclasses.replace(dataset, class_names=class_names or dataset.class_names)


def _features(table: tables.Table, reserved: set[str]) -> np.ndarray:
    names = sorted(set(table.columns) - reserved, key=_natural)
    if not names:
        raise errors.InputError(f"{table.path}: has no feature columns.")
    if "" in names:
        raise errors.InputError(
            f"{table.path}: a column has no name. Name it, or remove it if it holds row numbers."
        )
    return np.stack([table.numbers(name) for name in names], axis=1)


def _natural(name: str) -> tuple[str, int, str]:
    """Features go in the order of their names (x2 before x10), whatever order the file has."""
    stem = name.rstrip("0123456789")
    return stem, len(name), name


def _labels(table: tables.Table, column: str, numeric: bool) -> tuple[np.ndarray, list[str] | None]:
    points = np.array([cell.replace(",", ".") for cell in table.text(column)], object)
    parsed = np.isfinite(tables.to_numbers(points))  # so that a decimal comma is refused below
    # A few words among numbers are slips or marks for a missing value, not classes.
    if parsed.mean() <= 0.5:
        return encode(_names(table, column))
    values = table.numbers(column)
    return (values, None) if numeric or (values % 1).any() else encode(values)


def _names(table: tables.Table, column: str) -> np.ndarray:
    cells = table.text(column)
    spellings: dict[str, str] = {}
    for index, cell in enumerate(cells):
        if (first := spellings.setdefault(cell.lower(), cell)) != cell:
            table.fail(index, column, f"differs from {first!r} only in letter case: use one")
    return cells


def _read_npz(path: pathlib.Path) -> Dataset:
    required = ["x_train", "y_train", "x_test", "y_test"]
    with errors.reading(path, "an .npz archive of plain arrays"):
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file.files}
            if missing := [key for key in required if key not in keys]:
                raise errors.InputError(f"{path}: no array {missing[0]!r}, only {file.files}.")
            arrays = {key: file[keys[key]] for key in [*required, "client"] if key in keys}
    with _naming(path):
        return from_arrays(**arrays)


def read_idx_folder(folder: pathlib.Path) -> Dataset:
    arrays = [_read_idx(_find_idx(folder, name)) for name in IDX_FILES]
    with _naming(folder):
        return from_arrays(*(array[..., None] if array.ndim == 3 else array for array in arrays))


def _find_idx(folder: pathlib.Path, name: str) -> pathlib.Path:
    # Some archives spell the names with a dot. EMNIST's have a prefix, and `test` for `t10k`.
    found = {
        file.name.lower().removesuffix(".gz").replace(".", "-").replace("test-", "t10k-"): file
        for file in sorted(folder.iterdir())
        if file.is_file()
    }
    matches = [name] if name in found else [key for key in found if key.endswith(f"-{name}")]
    if not matches:
        raise errors.InputError(f"{folder}: a folder of IDX files needs {name} or {name}.gz.")
    if len(matches) > 1:
        first, second, *_ = (found[key].name for key in matches)
        raise errors.InputError(
            f"{folder}: holds several sets, such as {first} and {second}. Put the four files of "
            "one into a folder of their own."
        )
    return found[matches[0]]


def _read_idx(path: pathlib.Path) -> np.ndarray:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with errors.reading(path, "an IDX file"), opener(path, "rb") as file:
        magic, dimensions = struct.unpack("3sB", file.read(4))
        if magic != b"\0\0\x08" or not dimensions:
            raise ValueError("it does not start with the mark of unsigned bytes")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        check_size(path, size := math.prod(shape))
        content = file.read(size + 1)
        if len(content) != size:
            raise ValueError(f"its length does not fit the shape {shape} in its header")
        return np.frombuffer(content, np.uint8).reshape(shape)


@contextlib.contextmanager
def _naming(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except errors.InputError as error:
        raise errors.InputError(f"{path}: {error}") from None
