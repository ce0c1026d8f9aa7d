"""Arrays that stay in their `.npy` files, and so may exceed the machine's memory."""

import dataclasses
import hashlib
import math
import pathlib
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from afl_sim.base import errors
from afl_sim.base.seeding import Stream
from afl_sim.data import cache

MAX_LOADED_BYTES = 2**28  # fixed, so that results do not depend on the machine
_VALUES_AT_ONCE = 2**23
_SAMPLED_EXAMPLES, _SAMPLED_BYTES = 4096, 2**26


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mapped:
    """Some rows of a file. A boolean mask selects without reading, and other indices read.

    It is no NumPy array, so that nothing can copy all of it by accident.

    Attributes:
        array: a view of the whole file.
        rows: the places in `array` of the examples.
        dtype: of what is read.
        digest: of the file's values.
        largest: of the file's values.
        is_whole: whether all of the file's values are whole numbers.
    """

    array: np.ndarray
    rows: np.ndarray
    dtype: np.dtype
    digest: bytes
    largest: float
    is_whole: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.array.shape[1:]

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Mapped(shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, np.ndarray) and index.dtype == bool:
            return dataclasses.replace(self, rows=self.rows[index])
        return np.ascontiguousarray(self.array[self.rows[index]], self.dtype)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise errors.InputError(
            f"x, of the shape {self.shape}, is mapped from its file and cannot be used whole. "
            "Index some examples, or read all with x[:]."
        )

    def take(self, indices: Any, axis: int, out: Any = None, mode: Any = "raise") -> np.ndarray:
        """As NumPy's, along the axis of the examples."""
        if axis:
            self.__array__()
        found = self.array[self.rows.take(indices, mode=mode)]
        if out is None:
            return np.ascontiguousarray(found, self.dtype)
        out[...] = found
        return out

    def astype(self, dtype: Any, copy: bool = False) -> "Mapped":
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def max(self) -> float:
        return self.largest

    def identity(self) -> bytes:
        """Differs whenever the examples do."""
        return self.digest + repr(self.array.strides).encode() + self.rows.tobytes()


def load(path: pathlib.Path) -> Any:
    """A small file's array, or a `Mapped`, whose values are checked once for each file."""
    with errors.reading(path, "an .npy file of a plain array"):
        array = np.asarray(np.lib.format.open_memmap(path, "r"))
    dtype = array.dtype.newbyteorder("=")
    if array.nbytes <= MAX_LOADED_BYTES or array.ndim < 2:
        return array.astype(dtype)
    if dtype.kind not in "biuf":
        raise errors.InputError(f"{path}: must hold numbers, not {dtype}.")
    if not array.flags.c_contiguous:
        raise errors.InputError(
            f"{path}: is in Fortran order, which scatters each example over the file. Save "
            "np.ascontiguousarray(x) instead."
        )
    facts = cache.cached([path], "facts", lambda: _scan(path, array))
    rows, digest = np.arange(len(array), dtype=np.int64), facts["digest"].tobytes()
    return Mapped(array, rows, dtype, digest, float(facts["largest"]), bool(facts["is_whole"]))


def _scan(path: pathlib.Path, array: np.ndarray) -> cache.Arrays:
    digest, largest, is_whole = hashlib.sha256(), -math.inf, True
    step = max(1, _VALUES_AT_ONCE // array[0].size)
    for start in range(0, len(array), step):
        piece = array[start : start + step]
        if (example := first_unusable(piece)) is not None:
            raise errors.InputError(
                f"{path}: has a NaN, infinite or huge value in example {start + example}."
            )
        digest.update(piece.data)
        largest = max(largest, float(piece.max()))
        is_whole = is_whole and (piece.dtype.kind != "f" or not (piece % 1).any())
    checksum = np.frombuffer(digest.digest(), np.uint8)
    return {"digest": checksum, "largest": np.array(largest), "is_whole": np.array(is_whole)}


def first_unusable(array: np.ndarray) -> int | None:
    """The first example with a value that JAX's 32 bits would wrap or overflow silently."""
    if array.dtype.kind != "f" and array.itemsize < 4:
        return None
    limit = np.finfo(np.float32).max if array.dtype.kind == "f" else np.iinfo(np.int32).max
    if -float(limit) <= float(array.min()) and float(array.max()) <= float(limit):
        return None
    return int(np.argwhere(~(np.abs(array.astype(float)) <= limit))[0][0])


def sample(x: Any) -> np.ndarray:
    """All of an array in memory, or some of a mapped one's examples, which are always the same."""
    if not isinstance(x, Mapped):
        return x
    count = min(len(x), _SAMPLED_EXAMPLES, max(1, _SAMPLED_BYTES // x.array[0].nbytes))
    return x[np.sort(Stream.SPLIT.rng(0).choice(len(x), count, replace=False))]


def viewed(x: Any, view: Callable[[np.ndarray], np.ndarray]) -> Any:
    """`view(x)`, for a `view` that copies nothing and keeps the first axis."""
    return dataclasses.replace(x, array=view(x.array)) if isinstance(x, Mapped) else view(x)


def is_among(examples: Any) -> bool:
    """Whether any array of that tree is mapped."""
    return any(isinstance(leaf, Mapped) for leaf in jax.tree.leaves(examples))


def contiguous(x: Any) -> Any:
    return x if isinstance(x, Mapped) else np.ascontiguousarray(x)
