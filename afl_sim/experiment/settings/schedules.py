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
from afl_sim.experiment.settings import datasets, methods
from afl_sim.experiment.settings.config import Config, method_defaults, tagged
from afl_sim.timing import devices, traces

UNBOUNDED = 10**6  # the cap of a round that lasts until its slowest client arrives


def make(
    config: Config, dataset: Dataset, federated: Data, client: Client, fast: list[int]
) -> timing.Schedule:
    """`fast` are the clients that have the attack's speed."""
    own, count = config.schedule, config.num_clients
    size = own.buffer_size
    names = dataset.client_names if config.data.partition == "natural" else None
    if own.arrivals is not None:
        path = os.path.expanduser(own.arrivals)
        return timing.replay(path, count, size, mode=own.mode, reply=own.reply, names=names)
    if own.delays is not None:
        return timing.delayed(count, size, own.delays, seed=_seed(config))
    clocks = _clocks(config, dataset, federated, client, names)
    if fast:
        work = np.ones(count) if clocks.work is None else np.array(clocks.work, float)
        work[fast] /= config.attack.speed
        clocks = dataclasses.replace(clocks, work=work)
    if callable(own.policy):
        return timing.custom(clocks, own.policy, size)
    if own.policy is not None:
        return _of_bundled_policy(config, clocks)
    make: Any = timing.asynchronous if own.mode == "async" else timing.synchronous
    given = {name: getattr(own, name) for name in declared(make)}
    if own.mode == "sync":
        weights = _per_client(own.weights, "weight", traces.client_names(count, names))
        given["weights"] = federated.sizes if own.sampling == "size" else weights
    return make(clocks, size, **given)


def waits_for_all(policy: Any) -> bool:
    return isinstance(policy, str) and trait(methods.POLICIES[policy], "waits_for_all", False)


def _of_bundled_policy(config: Config, clocks: timing.Clocks) -> timing.Schedule:
    schedule, needed = config.schedule, method_defaults(config).get("schedule.policy")
    if waits_for_all(needed) and schedule.policy != needed:
        raise errors.InputError(f"The algorithm {config.algorithm.name} needs the policy {needed}.")
    policy, cap = methods.POLICIES[schedule.policy], schedule.buffer_size
    given = {k: v for k in declared(policy) if (v := getattr(schedule, k)) is not None}
    for name in inspect.signature(policy).parameters:  # which it may share with its algorithm
        if f"algorithm.{name}" in tagged(ROUND_SIZE):
            given[name] = getattr(config.algorithm, name) or cap
    if waits_for_all(schedule.policy):
        cap = UNBOUNDED
    elif trait(policy, "may_take_all") and cap > 1:  # a buffer of 1 stays, as some rules need
        cap = max(cap, clocks.num_clients)
    return timing.custom(clocks, functools.partial(policy, **given), cap)


def _clocks(
    config: Config, dataset: Dataset, federated: Data, client: Client, names: Sequence[str] | None
) -> timing.Clocks:
    own, known = config.schedule, traces.client_names(config.num_clients, names)
    seed = _seed(config)
    latency, availability, slowness = own.latency, own.availability, None
    if isinstance(latency, str):
        shape = () if own.latency_shape is None else (own.latency_shape,)
        latency = getattr(timing.latency, latency)(*shape)
    if isinstance(availability, str):
        availability = getattr(timing.availability, availability)(own.period, own.online_fraction)
    if own.windows is not None:
        availability = devices.read_windows(os.path.expanduser(own.windows), known, seed)
    if own.latency_by_label:
        datasets.require_classes(dataset, "schedule.latency_by_label")
        slowness = np.bincount(federated.clients, federated.train["y"]) / federated.sizes
    means, per_step = _per_client(own.mean_latencies, "latency", known), own.latency_per_step
    rates = {name: _per_client(getattr(own, name), name, known) for name in ("upload", "download")}
    if own.devices is not None:
        table = devices.read_devices(os.path.expanduser(own.devices), known, seed)
        means, per_step = table.example_time * (client.batch_size or federated.sizes), True
        for name in (name for name in rates if getattr(table, name) is not None):
            if rates[name] is not None:
                raise errors.ArgumentError(name, "is given by schedule.devices too.")
            rates[name] = getattr(table, name)
    steps = count_steps(client, federated.sizes) if per_step else None
    return timing.Clocks(
        config.num_clients,
        rate_sigma=own.rate_sigma,
        mean_latencies=means,
        slowness=slowness,
        work=steps if own.one_draw_per_job else None,
        steps=None if own.one_draw_per_job else steps,
        latency=latency,
        availability=availability,
        dropout=own.dropout,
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
