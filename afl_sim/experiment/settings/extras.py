"""The keyword arguments of a file's `get_config`, which are the settings `extra.<name>`."""

import ast
import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from afl_sim.base import errors

PREFIX = "extra."
VALUE = errors.Accepts(
    "a number, a text, true, false or None", lambda v: v is None or isinstance(v, int | float | str)
)


class Extra(Mapping[str, Any]):
    """`config.extra`. It can only be read, because the function has used the values by then."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        vars(self).update(values or {})

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __hash__(self) -> int:
        return hash(tuple(vars(self).items()))

    def __repr__(self) -> str:
        return repr(vars(self))

    def __setitem__(self, name: str, value: Any) -> NoReturn:
        raise errors.InputError(f"Set extra.{name} with afl.load_config(file, {name}={value!r}).")

    __setattr__ = __setitem__


def is_setting(argument: inspect.Parameter) -> bool:
    is_named = argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
    return is_named and (argument.default is argument.empty or VALUE.test(argument.default))


def arguments(get_config: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each setting. One that is given as `Text` is read as its default's type."""
    parameters = inspect.signature(get_config).parameters.values()
    defaults = {argument.name: argument.default for argument in filter(is_setting, parameters)}
    values = defaults | {name: read(name, value, defaults) for name, value in given.items()}
    for name, value in values.items():
        if value is inspect.Parameter.empty:
            raise errors.InputError(f"get_config needs {name}: give `extra.{name}`.")
        VALUE.check(**{PREFIX + name: value})
    return values


class Text(str):
    """A value from the command line."""


def read(name: str, value: Any, known: Mapping[str, Any]) -> Any:
    if name not in known:
        takes = f"get_config takes {', '.join(known) or 'no number, text or truth value'}."
        raise errors.InputError(f"There is no setting {PREFIX}{name}: {takes}")
    return as_type_of(known[name], PREFIX + name, value)


def as_type_of(like: Any, path: str, value: Any) -> Any:
    if isinstance(value, str) and value in ("inf", "-inf") and not isinstance(like, str):
        return float(value)  # as it is typed, and stored
    if not isinstance(value, Text):
        return value
    parsed = _literal(value)
    if isinstance(like, str):
        return str(value)
    if isinstance(like, int | float) and parsed is not None:
        accepts = errors.BOOLEAN if isinstance(like, bool) else _NUMBER
        parsed = bool(parsed) if isinstance(like, bool) and parsed in (0, 1) else parsed
        accepts.check(**{path: parsed})
    return float(parsed) if isinstance(like, float) and parsed is not None else parsed


_NUMBER = errors.Accepts("a number", lambda v: type(v) in (int, float))


def _literal(text: str) -> Any:
    words = {"true": True, "false": False, "none": None, "null": None}
    with contextlib.suppress(ValueError, SyntaxError):
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    return str(text)
