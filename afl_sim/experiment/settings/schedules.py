"""From a config to a schedule."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from afl_sim import timing
from afl_sim.base import errors
from afl_sim.base.declarations import ROUND_SIZE, declared, trait
from afl_sim.clients import Client
from afl_sim.clients.client import count_steps
from afl_sim.data import Data, Dataset
from afl_sim.data.dataset import Notes
from afl_sim.experiment.settings import datasets, methods
from afl_sim.experiment.settings.config import Config, method_defaults, settings, tagged, values
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.timing import devices, traces
from afl_sim.timing.schedule import UNBOUNDED
from afl_sim.topologies import members


def make(
    config: Config, dataset: Dataset, data: Data, client: Client, fast: list[int], reuse: Reuse
) -> timing.Schedule:
    """`fast` are the clients that have the attack's speed."""
    inputs = [*values(config.schedule), config.seed, data, config.algorithm.name]
    inputs += client.steps, client.epochs, client.batch_size, fast, config.attack.speed
    inputs += map(settings(config).get, tagged(ROUND_SIZE))
    make_anew = functools.partial(_make, config, dataset, data, client, fast)
    return reuse.stage("schedule", inputs, lambda _: make_anew(), Notes())


def buffer_size(config: Config, given: Any, dataset: Dataset, count: int) -> int:
    """`given` is the schedule before it was resolved. The default is lowered to what is there."""
    size, edges = config.schedule.buffer_size, config.topology.edges
    if given.buffer_size or given.sample_size or given.policy or size == "all":
        return count if size == "all" else size
    if edges is not None:
        names = traces.client_names(count, _names(config, dataset))
        return min(size, *map(len, members.of_edges(edges, names, None)))
    return min(size, count) if given.mode == "sync" else size


def _names(config: Config, dataset: Dataset) -> Sequence[str] | None:
    return dataset.client_names if config.data.partition == "natural" else None


def _make(
    config: Config, dataset: Dataset, data: Data, client: Client, fast: list[int]
) -> timing.Schedule:
    schedule, count = config.schedule, config.num_clients
    size, mode = schedule.buffer_size, schedule.mode
    names = _names(config, dataset)
    if schedule.arrivals is not None:
        path = os.path.expanduser(schedule.arrivals)
        return timing.replay(path, count, size, mode=mode, reply=schedule.reply, names=names)
    if schedule.delays is not None:
        return timing.delayed(count, size, schedule.delays, seed=_seed(config))
    clocks = _clocks(config, dataset, data, client, names)
    if fast:
        work = np.ones(count)
        work[fast] /= config.attack.speed
        clocks = dataclasses.replace(clocks, work=work)
    if callable(schedule.policy):
        return timing.custom(clocks, schedule.policy, size)
    if schedule.policy is not None:
        return _of_bundled_policy(config, clocks)
    make: Any = timing.asynchronous if mode == "async" else timing.synchronous
    given = {name: getattr(schedule, name) for name in declared(make)}
    if mode == "sync":
        weights = _per_client(schedule.weights, "weight", traces.client_names(count, names))
        given["weights"] = data.sizes if schedule.sampling == "size" else weights
    return make(clocks, size, **given)


def waits_for_all(policy: Any) -> bool:
    return isinstance(policy, str) and trait(methods.POLICIES[policy], "waits_for_all", False)


def _of_bundled_policy(config: Config, clocks: timing.Clocks) -> timing.Schedule:
    schedule, needed = config.schedule, method_defaults(config).get("schedule.policy")
    if waits_for_all(needed) and schedule.policy != needed:
        raise errors.InputError(f"The algorithm {config.algorithm.name} needs the policy {needed}.")
    policy, cap = methods.POLICIES[schedule.policy], schedule.buffer_size
    given = {k: v for k in declared(policy) if (v := getattr(schedule, k)) is not None}
    for name, argument in inspect.signature(policy).parameters.items():
        if f"algorithm.{name}" in tagged(ROUND_SIZE):  # which it shares with its algorithm
            usual = argument.default if argument.kind is argument.KEYWORD_ONLY else cap
            given[name] = getattr(config.algorithm, name) or usual
    if waits_for_all(schedule.policy):
        cap = UNBOUNDED
    elif trait(policy, "takes_more"):
        cap = given["round_size"] + clocks.num_clients
    elif trait(policy, "may_take_all") and cap > 1:  # a buffer of 1 stays, as some rules need
        cap = max(cap, clocks.num_clients)
    return timing.custom(clocks, functools.partial(policy, **given), cap)


def _clocks(
    config: Config, dataset: Dataset, data: Data, client: Client, names: Sequence[str] | None
) -> timing.Clocks:
    schedule, known = config.schedule, traces.client_names(config.num_clients, names)
    seed = _seed(config)
    latency, availability, slowness = schedule.latency, schedule.availability, None
    if isinstance(latency, str):
        shape = () if schedule.latency_shape is None else (schedule.latency_shape,)
        latency = getattr(timing.latency, latency)(*shape)
    if isinstance(availability, str):
        spells = getattr(timing.availability, availability)
        availability = spells(schedule.period, schedule.online_fraction)
    if schedule.windows is not None:
        availability = devices.read_windows(os.path.expanduser(schedule.windows), known, seed)
    if schedule.latency_by_label:
        datasets.require_classes(dataset, "schedule.latency_by_label")
        slowness = np.bincount(data.clients, data.train["y"]) / data.sizes
    means = _per_client(schedule.mean_latencies, "latency", known)
    rates = {way: _per_client(getattr(schedule, way), way, known) for way in ("upload", "download")}
    if schedule.devices is not None:
        table = devices.read_devices(os.path.expanduser(schedule.devices), known, seed)
        means = table.example_time * (client.batch_size or data.sizes)
        for name in (name for name in rates if getattr(table, name) is not None):
            if rates[name] is not None:
                raise errors.ArgumentError(name, "is given by schedule.devices too.")
            rates[name] = getattr(table, name)
    is_per_step = schedule.latency_per_step or schedule.devices is not None
    steps = count_steps(client, data.units) if is_per_step else None
    return timing.Clocks(
        config.num_clients,
        rate_sigma=schedule.rate_sigma,
        mean_latencies=means,
        slowness=slowness,
        steps=steps,
        one_draw=schedule.one_draw_per_job,
        latency=latency,
        availability=availability,
        dropout=schedule.dropout,
        names=names,
        seed=seed,
        **rates,
    )


def _seed(config: Config) -> int:
    return config.seed if config.schedule.seed is None else config.schedule.seed


def _per_client(value: Any, column: str, names: Sequence[str]) -> Any:
    if not errors.PATH.test(value):
        return None if value is None else np.array(value)
    return traces.read_values(os.path.expanduser(value), column, names, zero=column == "weight")
