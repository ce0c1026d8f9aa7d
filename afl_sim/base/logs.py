"""A sequence of numbers that only grows, and that states can share."""

import array
import dataclasses
import hashlib
from collections.abc import Iterable

import numpy as np
from immutables import Map

_CHUNK = 128  # numbers
_BYTES = 8


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Immutable. Adding a number, reading one and comparing two logs cost the same at any size."""

    _chunks: Map[int, tuple[bytes, bytes]] = Map()  # noqa: RUF009 (each with a digest of all so far)
    _tail: bytes = b""

    def __len__(self) -> int:
        return len(self._chunks) * _CHUNK + len(self._tail) // _BYTES

    def __getitem__(self, index: int) -> float:
        chunk, place = divmod(index, _CHUNK)
        return memoryview(self._chunk(chunk)).cast("d")[place]

    def plus(self, values: Iterable[float]) -> "Log":
        chunks, tail, size = self._chunks, self._tail + array.array("d", values), _CHUNK * _BYTES
        if len(tail) == len(self._tail):
            return self
        whole = len(tail) // size * size
        for first in range(0, whole, size):
            content = tail[first : first + size]
            earlier = chunks[len(chunks) - 1][1] if chunks else b""
            chunks = chunks.set(len(chunks), (content, hashlib.sha256(earlier + content).digest()))
        return Log(chunks, tail[whole:])

    def agrees_with(self, other: "Log", count: int) -> bool:
        """Whether the first `count` numbers, which both must have, are the same."""
        return self is other or self._start(count) == other._start(count)

    def to_array(self) -> np.ndarray:
        return np.frombuffer(b"".join(map(self._chunk, range(len(self._chunks) + 1)))).copy()

    def _chunk(self, index: int) -> bytes:
        return self._tail if index == len(self._chunks) else self._chunks[index][0]

    def _start(self, count: int) -> tuple[bytes, bytes]:
        chunk, rest = divmod(count, _CHUNK)
        return self._chunks[chunk - 1][1] if chunk else b"", self._chunk(chunk)[: rest * _BYTES]


EMPTY = Log()
