"""The bundled algorithms and the users' own, which a config finds by their names alike."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from afl_sim import algorithms
from afl_sim.aggregators import Aggregator
from afl_sim.algorithms.protocol import UPLOAD_BYTES
from afl_sim.base import errors
from afl_sim.base.declarations import HOOK, Idle, Setting, Unused, declared
from afl_sim.clients import Client
from afl_sim.experiment.settings import extras
from afl_sim.timing import policies

# An algorithm's own file may hold its policy, which `with_defaults` then gives as a function.
_DEFAULTS = (getattr(getattr(algorithms, name), "defaults", {}) for name in algorithms.__all__)
_POLICIES = [getattr(policies, name) for name in policies.__all__]
_POLICIES += filter(callable, (defaults.get("schedule.policy") for defaults in _DEFAULTS))
POLICIES = {policy.__name__: policy for policy in _POLICIES}


def _is_entry(name: Any, method: Any) -> bool:
    is_free = name not in algorithms.__all__ and str(name).lower() not in ("none", "null")
    is_name = isinstance(name, str) and re.fullmatch(r"[^,:=\s]([^,:=]*[^,:=\s])?", name)
    takes_client = callable(method) and inspect.signature(method).parameters
    return bool(is_name and is_free and (takes_client or isinstance(method, Aggregator)))


METHODS = errors.Accepts(
    "a dict of aggregators or functions `client -> afl.Algorithm`, by names that are not bundled "
    "and have no comma, colon or =",
    lambda v: isinstance(v, Mapping) and all(_is_entry(*entry) for entry in v.items()),
)


_AGGREGATOR = errors.Accepts(
    "an afl.aggregators.Aggregator, such as buffered(function)", lambda v: isinstance(v, Aggregator)
)


@dataclasses.dataclass
class Common:
    """The settings that go with any algorithm.

    Attributes:
        name: One of [the algorithms](algorithms.md) or of `methods`. By default the first of
            `methods`, or else `plain`, or `fedavg` with an aggregator of your own.
        methods: [Your own methods by name](extending.md#a-name-for-your-method), as a dict of
            aggregators or of functions `(client, settings...) -> afl.Algorithm`.
        aggregator: Replaces the named algorithm's aggregator, and keeps its client.
        transform: `(delta, arrival) -> delta`, applied to each update first.
        error_feedback: The client applies that transform, and adds what it left out to its next
            update.
        upload_bytes: The size of one update, or `dense`. Counting bytes needs it with a transform
            or `finish` of your own.
    """

    name: Annotated[str | None, errors.one_of(algorithms.__all__)] = None
    methods: Annotated[Any, METHODS] = None
    aggregator: Annotated[Any, _AGGREGATOR] = None
    transform: Annotated[Any, errors.FUNCTION, HOOK] = None
    error_feedback: Annotated[bool, errors.BOOLEAN, Unused("without algorithm.transform")] = False
    upload_bytes: Annotated[Any, UPLOAD_BYTES, Idle("without count_bytes or a bandwidth")] = None


OF_EVERY_ALGORITHM = declared(Common)


def of_user(methods: Any) -> dict[str, Any]:
    """Of `algorithm.methods`. A stored run's config has only a placeholder there."""
    return dict(methods) if METHODS.test(methods) else {}


def find(name: str | None, methods: Any) -> Callable[..., algorithms.Algorithm]:
    if (method := of_user(methods).get(str(name))) is None:
        return getattr(algorithms, name) if name in algorithms.__all__ else algorithms.DEFAULT
    return method if callable(method) else lambda client: algorithms.Algorithm(client, method)


def defaults(name: str | None, methods: Any) -> dict[str, Any]:
    """Those that `with_defaults` gave to it, or to the bundled method that it is built on."""
    function = find(name, methods)
    if name in of_user(methods) and not hasattr(function, "defaults"):
        with contextlib.suppress(Exception):  # its faults show when it is built
            return dict(function(Client()).made_for)
    found = getattr(function, "defaults", {})
    return {k: v.__name__ if callable(v) and v in _POLICIES else v for k, v in found.items()}


def settings(name: str | None, methods: Any) -> dict[str, Setting]:
    """A user's function has one for each further argument that a flag could give."""
    function = find(name, methods)
    if name not in of_user(methods):
        return declared(function)
    arguments = list(inspect.signature(function).parameters.values())[1:]
    ours = (x for x in arguments if extras.is_setting(x) and x.name not in OF_EVERY_ALGORITHM)
    return {argument.name: Setting(argument.default, None, extras.VALUE) for argument in ours}
