"""The bundled algorithms and the users' own, which a config finds by their names alike."""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from afl_sim import algorithms
from afl_sim.aggregators import Aggregator
from afl_sim.base import errors
from afl_sim.base.declarations import Setting, declared
from afl_sim.clients import Client
from afl_sim.experiment.settings import extras

OF_EVERY_ALGORITHM = (
    "name",
    "methods",
    "aggregator",
    "transform",
    "error_feedback",
    "upload_bytes",
)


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


def of_user(methods: Any) -> dict[str, Any]:
    """Of `algorithm.methods`. A stored run's config has only a placeholder there."""
    return dict(methods) if METHODS.test(methods) else {}


def find(name: str | None, methods: Any) -> Callable[..., algorithms.Algorithm]:
    if (method := of_user(methods).get(str(name))) is None:
        return getattr(algorithms, name if name in algorithms.__all__ else "plain")
    return method if callable(method) else lambda client: algorithms.Algorithm(client, method)


def defaults(name: str | None, methods: Any) -> dict[str, Any]:
    """Those that `with_defaults` gave to it, or to the bundled method that it is built on."""
    function = find(name, methods)
    if name in of_user(methods) and not hasattr(function, "defaults"):
        with contextlib.suppress(Exception):  # its faults show when it is built
            return dict(function(Client()).made_for)
    return getattr(function, "defaults", {})


def settings(name: str | None, methods: Any) -> dict[str, Setting]:
    """A user's function has one for each further argument that a flag could give."""
    function = find(name, methods)
    if name not in of_user(methods):
        return declared(function)
    arguments = list(inspect.signature(function).parameters.values())[1:]
    return {
        own.name: Setting(own.default, None, extras.VALUE, False)
        for own in arguments
        if extras.is_setting(own) and own.name not in OF_EVERY_ALGORITHM
    }
