"""A setting is a keyword argument with its range, as in `b1: Annotated[float, DECAY] = 0.9`.

The check of a call, the field of the config, the flag and the row in the manual follow from that.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_args

from afl_sim.base import errors

# Marks a setting that changes the client alone, and so holds under another aggregator too.
OF_CLIENT = "of the client"

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Setting(NamedTuple):
    default: Any
    kind: Any
    accepts: errors.Accepts
    of_client: bool


@functools.cache
def declared(function: Callable[..., Any]) -> dict[str, Setting]:
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            kind, accepts, *marks = get_args(parameter.annotation)
            found[name] = Setting(parameter.default, kind, accepts, OF_CLIENT in marks)
    return found


def by_name(module: Any) -> dict[str, dict[str, Setting]]:
    """The settings of each public function of a module."""
    return {name: declared(getattr(module, name)) for name in module.__all__}


def merged(groups: Iterable[dict[str, Setting]]) -> dict[str, list[Setting]]:
    """Several functions may declare one name, each with its own default and range."""
    found: dict[str, list[Setting]] = {}
    for group in groups:
        for name, setting in group.items():
            found.setdefault(name, []).append(setting)
    return found


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **given: Arguments.kwargs) -> Result:
        for name, setting in declared(function).items():
            value = given.get(name, setting.default)
            if value is not None or type(None) not in get_args(setting.kind):
                setting.accepts.check(**{name: value})
        return function(*args, **given)

    return call
