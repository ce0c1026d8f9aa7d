"""A dataset from a folder of four IDX files, as MNIST comes."""

import gzip
import math
import pathlib
import struct

import numpy as np

from afl_sim.base import errors
from afl_sim.data import cache
from afl_sim.data.dataset import Dataset, from_arrays, naming

_KINDS = "images-idx3-ubyte", "labels-idx1-ubyte"
IDX_FILES = tuple(f"{split}-{kind}" for split in ("train", "t10k") for kind in _KINDS)


def read_idx_folder(folder: pathlib.Path) -> Dataset:
    files = [_find_idx(folder, name) for name in IDX_FILES]
    found = cache.cached(files, "idx", lambda: {file.name: _read_idx(file) for file in files})
    arrays = (array[..., None] if array.ndim == 3 else array for array in found.values())
    with naming(folder):
        return from_arrays(*arrays)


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
        errors.check_size(path, size := math.prod(shape))
        content = file.read(size + 1)
        if len(content) != size:
            raise ValueError(f"its length does not fit the shape {shape} in its header")
        return np.frombuffer(content, np.uint8).reshape(shape)
