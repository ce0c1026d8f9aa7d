"""A config's settings by their dotted names: their values and tags, and what follows from them."""

import copy
import dataclasses
import functools
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import optax

from afl_sim import algorithms
from afl_sim.base import errors
from afl_sim.base.declarations import ROUND_SIZE, Unused
from afl_sim.base.errors import Accepts, one_of
from afl_sim.data import files
from afl_sim.experiment.settings import extras, methods, optimizers
from afl_sim.experiment.settings.extras import Extra
from afl_sim.experiment.settings.sections import AlgorithmConfig, Section, settings_of_methods
from afl_sim.experiment.settings.sections import Config as Config
from afl_sim.models.losses import as_named
from afl_sim.topologies.settings import completed

_BUFFER_SIZE = 5
_WITH_SHAPE = "uniform", "lognormal", "pareto"
_WITH_MOMENTUM = "sgd", "rmsprop", optax.sgd, optax.rmsprop
VALIDATION_FRACTION = 0.2  # where something needs validation examples


def _walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Accepts]]:
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if "accepts" in field.metadata:
            yield prefix + field.name, value, field.metadata["accepts"]
        elif isinstance(kind := field.default_factory, type):
            if not isinstance(value, kind):
                example = f"{field.name}.{dataclasses.fields(kind)[0].name}"
                raise errors.InputError(f"{field.name} is a group of settings, such as {example}.")
            found = {path: (x, accepts) for path, x, accepts in _walk(value, f"{field.name}.")}
            found |= _with_methods(value) if isinstance(value, AlgorithmConfig) else {}
            yield from ((path, *rest) for path, rest in found.items())
        elif field.name == "extra":
            if not isinstance(value, Extra):
                raise errors.InputError("extra holds get_config's arguments, and cannot be set.")
            yield from ((extras.PREFIX + name, x, extras.VALUE) for name, x in vars(value).items())


@functools.cache
def tags() -> dict[str, tuple[str, ...]]:
    """Those of each setting."""
    fields = {field.name: field for field in dataclasses.fields(Config)}
    for name, field in list(fields.items()):
        if isinstance(kind := field.default_factory, type):
            fields |= {f"{name}.{inner.name}": inner for inner in dataclasses.fields(kind)}
    return {path: field.metadata.get("tags", ()) for path, field in fields.items()}


@functools.cache
def tagged(tag: str) -> tuple[str, ...]:
    return tuple(path for path, found in tags().items() if tag in found)


def _with_methods(section: AlgorithmConfig) -> dict[str, tuple[Any, Accepts]]:
    """The users' methods bring further names and settings, whose ranges are theirs to check."""
    names = one_of([*algorithms.__all__, *methods.of_user(section.methods)])
    further = [*vars(section._of_methods), *settings_of_methods(section)]
    found = {f"algorithm.{name}": (getattr(section, name), extras.VALUE) for name in further}
    words = f"{names.words}, or a name that algorithm.methods gives to your own"
    accepts = dataclasses.replace(names | errors.NONE, words=words)
    return found | {"algorithm.name": (section.name, accepts)}


def settings(config: Config) -> dict[str, Any]:
    """Every value by its dotted name."""
    return {path: value for path, value, _ in _walk(config)}


def values(section: Any) -> list[Any]:
    return [getattr(section, field.name) for field in dataclasses.fields(section)]


def is_given(config: Config, path: str, none_counts: bool = False) -> bool:
    """Whether someone has set it, be it to its default."""
    group, _, name = path.rpartition(".")
    section = getattr(config, group) if group else config
    is_assigned = name in getattr(section, "_given", ())
    value, default = getattr(section, name), getattr(type(section)(), name, None)
    if value is None:
        return is_assigned and none_counts
    return is_assigned or default is None or not np.array_equal(value, default)


def accepted(config: Config | None = None) -> dict[str, Accepts]:
    return {path: accepts for path, _, accepts in _walk(config or Config())}


def assign(config: Config, path: str, value: Any) -> None:
    section, _, name = path.rpartition(".")
    if section == "extra":
        config.extra = Extra(vars(config.extra) | {name: value})
    elif section == "algorithm" and name not in AlgorithmConfig.__dataclass_fields__:
        config.algorithm._of_methods = Extra(vars(config.algorithm._of_methods) | {name: value})
    else:
        setattr(getattr(config, section) if section else config, name, value)


def clone(config: Config) -> Config:
    """A copy that shares only the users' own objects."""
    twin = copy.copy(config)
    for field in dataclasses.fields(config):
        if isinstance(section := getattr(config, field.name), Section):
            setattr(twin, field.name, copy.copy(section))
    return twin


def method_defaults(config: Config) -> dict[str, Any]:
    return methods.defaults(config.algorithm.name, config.algorithm.methods)


def with_defaults(config: Config) -> Config:
    """A copy with the defaults that follow from the algorithm's name and from the other stops."""
    config = clone(config)
    name, named = config.algorithm.name, methods.of_user(config.algorithm.methods)
    if named:  # a run knows of no method but its own, so that it outlasts edits to the others
        name = config.algorithm.name = name or next(iter(named))
        config.algorithm.methods = {name: named[name]} if name in named else None
    defaults, known = method_defaults(config), accepted(config) if named else {}
    for path, value in defaults.items() if named else ():
        if path not in known:
            raise errors.InputError(
                f"with_defaults names no setting {path}.{errors.suggestion(path, known)}"
            )
        known[path].check(**{path: value})
    overridden = {path for path, _ in _unused(config, defaults)}
    overridden |= {path for path in defaults if is_given(config, path)}
    if config.schedule.sample_size is not None:
        overridden.add("schedule.buffer_size")
    for path in defaults.keys() - overridden:
        assign(config, path, defaults[path])
    config.client.optimizer = optimizers.by_name(config.client.optimizer)
    if config.client.optimizer == "adamw" and not is_given(config, "client.weight_decay"):
        config.client.weight_decay = optimizers.ADAMW_DECAY
    stops = {name for name in ("time", "accuracy", "patience") if is_given(config, f"stop.{name}")}
    if stops and not is_given(config, "stop.rounds"):
        config.stop.rounds = None
    return config


def resolved(config: Config) -> Config:
    """A copy with the choices filled in that follow from other settings alone."""
    config = with_defaults(config)
    schedule, algorithm = config.schedule, config.algorithm
    size = schedule.buffer_size or schedule.sample_size
    if schedule.mode == "sync" and schedule.policy is None:
        size = schedule.sample_size or size
    has_graph = config.topology.graph is not None
    schedule.buffer_size = schedule.sample_size = "all" if has_graph else size or _BUFFER_SIZE
    for name, value in completed(config.topology).items():
        setattr(config.topology, name, value)
    schedule.latency_per_step = bool(schedule.latency_per_step)
    if config.stop.patience:
        config.data.validation_fraction = config.data.validation_fraction or VALIDATION_FRACTION
    for name, setting in methods.settings(algorithm.name, algorithm.methods).items():
        if ROUND_SIZE in setting.tags and setting.default is None and not algorithm.aggregator:
            setattr(algorithm, name, getattr(algorithm, name) or size or None)
    if config.model.name == "transformers" and not (config.model.module or config.model.task):
        config.data.standardize = False  # the model has its own figures
    if config.data.name == "quadratic" and not (config.data.path or config.model.task):
        config.model.loss = config.model.loss or "mse"
    default: Any = algorithms.DEFAULT_FOR_A_RULE if algorithm.aggregator else algorithms.DEFAULT
    default = algorithms.DEFAULTS_ON_A_GRAPH[schedule.mode] if has_graph else default
    algorithm.name = algorithm.name or default.__name__
    return config


def validate(config: Config) -> None:
    """Checks each setting, and refuses those that another one would silently override."""
    if not isinstance(config, Config):
        raise errors.InputError(f"Expected an afl.Config, not {type(config).__name__}.")
    (methods.METHODS | errors.NONE).check(**{"algorithm.methods": config.algorithm.methods})
    for path, value, accepts in _walk(config):
        accepts.check(**{path: value})
    if config.client.steps is None and config.client.epochs is None:
        raise errors.InputError("client.steps and client.epochs cannot both be None.")
    config = with_defaults(config)
    for path, reason in _unused(config, changed(config)):
        its_policy = method_defaults(config).get("schedule.policy")
        if reason == "with schedule.policy" and config.schedule.policy == its_policy:
            reason = f"by algorithm.name={config.algorithm.name}, which has a policy of its own"
        problem = f"is not used {reason}. Leave it at {settings(Config())[path]}."
        if reason.startswith("without "):
            problem = f"needs {reason.removeprefix('without ')}. Set that too."
        raise errors.ArgumentError(path, problem)


def changed(config: Config) -> list[str]:
    """The settings that are not at their defaults. False in place of None switches nothing on."""
    given, defaults = settings(config), settings(Config())
    are_off = {path for path, x in defaults.items() if x is None and given[path] is False}
    return [k for k, x in defaults.items() if k not in are_off and not _is_same(given[k], x)]


def _is_same(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, str | numbers.Number) and value == default)


def _unused(config: Config, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each of those settings with an `Unused` tag that holds."""
    schedule, model, given = config.schedule, config.model, settings(config)
    conditions = {
        "in async mode": lambda: schedule.mode == "async",
        "in sync mode": lambda: schedule.mode != "async",
        "without schedule.latency_per_step": lambda: (
            not (schedule.latency_per_step or schedule.devices)
        ),
        "without a named schedule.availability": lambda: not isinstance(schedule.availability, str),
        "by this schedule.latency": lambda: schedule.latency not in _WITH_SHAPE,
        "by this client.optimizer": lambda: config.client.optimizer not in _WITH_MOMENTUM,
        "when client.learning_rate is a schedule": lambda: callable(config.client.learning_rate),
        "unless model.loss is mse or mae": lambda: (
            as_named(model.loss, model.ignore_label) not in ("mse", "mae")
        ),
        "unless data.path is a table": lambda: not files.is_table(config.data.path),
    }

    def holds(reason: str) -> bool:
        if reason in conditions:
            return conditions[reason]()
        word, path, *values = reason.split()  # as in `unless a.b is c or d`
        if values:
            return given[path] not in values[1::2]
        return (given[path] is None) == (word == "without")

    for path in paths:
        yield from ((path, k) for k in tags().get(path, ()) if isinstance(k, Unused) and holds(k))
