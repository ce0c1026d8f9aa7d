"""A setting is declared once, as an argument or a field with its range and any tags:

    b1: Annotated[float, DECAY, OF_CLIENT] = 0.9

The check of a call, the field of the config, the flag and the row in the manual follow from that,
and so does every list of settings. Its meaning is in the same docstring as the other arguments'.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar, get_args, get_origin

from afl_sim.base import errors

MAY_CHANGE = "may change in a resume"
FILE = "may be a path, which may move"
SEED = "is a seed, over which a sweep averages"
HOOK = "is a function that makes a method another one"
OF_CLIENT = "changes the client alone, and so holds under another aggregator too"
AFTER_READING = "does not change how the data is read"
WORK = "decides a job's batches"
EXAMPLES = "decides the examples that are scored"
PROBLEM = "makes the task harder or easier, whatever the method"
ROUND_SIZE = "decides how many arrivals a round has"
KEEPS_ROUNDS = "is of the schedule, but makes no round longer or shorter"

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Unused(str):
    """A tag that says where a setting is refused, as `with a.b` or `without a.b` or in words."""


class Idle(str):
    """The same, where another setting may well be meant to switch this one off."""


class Setting(NamedTuple):
    default: Any
    kind: Any
    accepts: errors.Accepts
    tags: tuple[str, ...] = ()


def as_setting(annotation: Any, default: Any) -> Setting:
    """A tag may be a tuple of tags."""
    kind, accepts, *tags = get_args(annotation)
    flat = [tag for some in tags for tag in (some if isinstance(some, tuple) else [some])]
    return Setting(default, kind, accepts, tuple(flat))


@functools.cache
def declared(function: Callable[..., Any]) -> dict[str, Setting]:
    """Those of a function or a dataclass."""
    parameters = inspect.signature(function).parameters.values()
    ours = (found for found in parameters if get_origin(found.annotation) is Annotated)
    return {found.name: as_setting(found.annotation, found.default) for found in ours}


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


def accepts(setting: Setting) -> errors.Accepts:
    is_optional = setting.default is None or type(None) in get_args(setting.kind)
    return setting.accepts | errors.NONE if is_optional else setting.accepts


class Checked:
    """A base for dataclasses, whose declared fields it checks."""

    def __post_init__(self) -> None:
        for name, setting in declared(type(self)).items():  # type: ignore[arg-type]
            accepts(setting).check(**{name: getattr(self, name)})


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **given: Arguments.kwargs) -> Result:
        for name, setting in declared(function).items():
            accepts(setting).check(**{name: given.get(name, setting.default)})
        return function(*args, **given)

    return call


def with_traits(**traits: Any) -> Callable[[Result], Result]:
    """What a config has to know of a method or a policy, so that it need not know its name."""

    def mark(function: Result) -> Result:
        vars(function)["traits"] = traits
        return function

    return mark


def trait(function: Any, name: str, default: Any = None) -> Any:
    return getattr(getattr(function, "func", function), "traits", {}).get(name, default)
