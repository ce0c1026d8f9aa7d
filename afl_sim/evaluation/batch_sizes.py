"""How many examples an evaluation can take at once. It depends on shapes alone, so runs repeat."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from afl_sim.base.tracing import inner_jaxprs

_MAX_ARRAY_BYTES = 150e6  # a call holds a few such arrays, and each thread makes one
_MARKER = 1013  # a batch size that no other axis is likely to have


def fitting(size: int, jaxpr: Any, trace: Callable[[int], Any]) -> int:
    """At most `size`, for which `jaxpr` is the trace. `trace` gives it for another size."""
    if max((count * each for count, each in _arrays(jaxpr)), default=0) <= _MAX_ARRAY_BYTES:
        return size
    growing = (count * each for count, each in _arrays(trace(_MARKER)) if count % _MARKER == 0)
    return max(1, min(size, int(_MAX_ARRAY_BYTES * _MARKER / max(1, *growing, 1))))


def _arrays(jaxpr: Any) -> Iterator[tuple[int, int]]:
    """Each computed array's number of values, and their size."""
    for equation in jaxpr.eqns:
        for kind in (atom.aval for atom in equation.outvars if hasattr(atom.aval, "dtype")):
            yield math.prod(kind.shape), kind.dtype.itemsize
        for inner in inner_jaxprs(equation):
            yield from _arrays(inner)
