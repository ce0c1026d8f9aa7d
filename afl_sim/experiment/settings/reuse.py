"""What one cell of a sweep leaves for the next."""

from collections.abc import Callable
from typing import Any, TypeVar

from afl_sim.data.dataset import Notes
from afl_sim.drivers.sharing import KernelCache

Result = TypeVar("Result")


class Reuse:
    """The compiled kernels, and the last result of each slow stage of a build."""

    def __init__(self, kernels: KernelCache | None = None) -> None:
        self.kernels = KernelCache() if kernels is None else kernels
        self._last: dict[str, tuple[list[Any], Any, list[str]]] = {}

    def stage(
        self, name: str, inputs: list[Any], make: Callable[[Notes], Result], notes: Notes
    ) -> Result:
        """`make(notes)`, unless the stage last had the same inputs. Objects go by identity."""
        inputs = [tuple(x) if isinstance(x, list) else x for x in inputs]  # as they are now
        if name not in self._last or not all(map(_is_same, inputs, self._last[name][0])):
            self._last.pop(name, None)  # so that two datasets are not held at once
            new_notes = Notes()
            self._last[name] = inputs, make(new_notes), new_notes.lines
        _, result, lines = self._last[name]
        notes.lines += lines
        return result


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is type(b) and isinstance(a, tuple) and len(a) == len(b):
        return all(map(_is_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, str | int | float) and a == b)
