"""The package's errors, and the checks that raise them."""

import contextlib
import dataclasses
import difflib
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import psutil


class InputError(ValueError):
    """A setting, file or folder that cannot be used. The message names it and the cause."""


class ArgumentError(InputError):
    """A bad argument, whose name is kept so that a config can report it as its own field."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name} {self.problem}"


class DivergenceError(ArithmeticError):
    """An update or a new version is not finite."""


@dataclasses.dataclass(frozen=True)
class Accepts:
    """The values that an argument may take, in words and as a test."""

    words: str
    test: Callable[[Any], bool]
    names: tuple[str, ...] = ()
    takes_tracers: bool = False

    def __or__(self, other: "Accepts") -> "Accepts":
        words, names = f"{self.words}, or {other.words}", self.names + other.names
        takes_tracers = self.takes_tracers or other.takes_tracers
        return Accepts(words, lambda v: self.test(v) or other.test(v), names, takes_tracers)

    def check(self, **arguments: object) -> None:
        for name, value in arguments.items():
            if self.takes_tracers and getattr(value, "shape", None) == ():
                try:
                    value = value.item()  # type: ignore[attr-defined]
                except TypeError:  # a tracer has no value yet
                    continue
            if not self.test(value):
                hint = suggestion(value, self.names)
                raise ArgumentError(name, f"must be {self.words}, not {value!r:.80}.{hint}")


def whole(low: int, high: int) -> Accepts:
    return Accepts(
        f"a whole number from {low:,} to {high:,}",
        lambda v: isinstance(v, numbers.Integral) and _is_number(v) and low <= int(v) <= high,
    )


def number(low: float, high: float = math.inf, *, above: bool = False) -> Accepts:
    words = f"a number above {low:g}" if above else f"a number of at least {low:g}"
    return Accepts(
        words if high == math.inf else f"{words} and at most {high:g}",
        lambda v: _is_number(v) and (v > low if above else v >= low) and v <= high,
        takes_tracers=True,
    )


def one_of(names: Iterable[str]) -> Accepts:
    names = tuple(names)
    return Accepts(f"one of {', '.join(names)}", lambda v: isinstance(v, str) and v in names, names)


def taking(*names: str) -> Accepts:
    def test(function: Any) -> bool:
        try:
            return bool(inspect.signature(function).bind(*names))
        except TypeError:
            return False

    return Accepts(f"a function of ({', '.join(names)})", test)


def list_of(words: str, each: Accepts) -> Accepts:
    def test(value: Any) -> bool:
        is_list = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
        return is_list and len(value) > 0 and all(map(each.test, value))

    return Accepts(words, test)


def _is_number(value: Any) -> bool:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and -1e300 < value < 1e300


def suggestion(typed: object, names: Iterable[str], likeness: float = 0.75) -> str:
    close = difflib.get_close_matches(str(typed).lower(), list(names), n=1, cutoff=likeness)
    return f" Did you mean {close[0]!r}?" if close else ""


@contextlib.contextmanager
def reading(path: os.PathLike[str] | str, kind: str) -> Iterator[None]:
    """Names the file in any failure to read it. Decoders raise many types on damaged bytes."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise InputError(f"{path}: cannot be read as {kind}: {cause}.") from error


def check_size(source: object, size: int) -> None:
    """Refuses arrays that this machine cannot hold, before they are made."""
    if size > (total := psutil.virtual_memory().total):
        raise InputError(
            f"{source}: needs {size / 1e9:,.1f} GB, but this machine has {total / 1e9:.1f} GB."
        )


NONE = Accepts("None", lambda v: v is None)
BOOLEAN = Accepts("true or false", lambda v: isinstance(v, bool))
FUNCTION = Accepts("a function", callable)
PATH = Accepts("a path", lambda v: isinstance(v, str | os.PathLike) and v != "")
POSITIVE = number(0, above=True)
NON_NEGATIVE = number(0)
FRACTION = number(0, 1, above=True)
DECAY = Accepts(
    "a number of at least 0 and below 1", lambda v: _is_number(v) and 0 <= v < 1, takes_tracers=True
)

# The stated limits: far above real use, and low enough to refuse a slip before it takes memory.
SEED = whole(0, 2**32 - 1)
CLIENTS = whole(1, 10_000_000)
BUFFER = whole(1, 1_000_000)
COUNT = whole(1, 1_000_000)
EVERY = whole(1, 2**31 - 1)
ROUNDS = whole(0, 2**31 - 1)
