"""From a config to a schedule."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from afl_sim import timing
from afl_sim.base import errors
from afl_sim.base.declarations import declared
from afl_sim.clients import Client
from afl_sim.clients.client import count_steps
from afl_sim.data import Data, Dataset
from afl_sim.experiment.settings import datasets
from afl_sim.experiment.settings.config import Config
from afl_sim.timing import devices, policies, traces

UNBOUNDED = 10**6  # the cap of a round that lasts until its slowest client arrives
WAITING = ("basgd", "malenia", "ringleader")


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
    limits = {name: getattr(own, name) for name in ("deadline", "max_jobs", "min_separation")}
    if own.mode == "async":
        return timing.asynchronous(
            clocks,
            size,
            concurrency=own.concurrency,
            reply=own.reply,
            max_staleness=own.max_staleness,
            **limits,
        )
    weights = _per_client(own.weights, "weight", traces.client_names(count, names))
    weights = federated.sizes if own.sampling == "size" else weights
    return timing.synchronous(
        clocks, size, weights=weights, over_selection=own.over_selection, **limits
    )


def _of_bundled_policy(config: Config, clocks: timing.Clocks) -> timing.Schedule:
    own, rule = config.schedule, config.algorithm.name
    if rule in WAITING and own.policy != rule:
        raise errors.InputError(f"The algorithm {rule} needs the policy of the same name.")
    policy, cap = getattr(policies, own.policy), own.buffer_size
    given = {k: v for k in declared(policy) if (v := getattr(own, k)) is not None}
    if own.policy == "basgd":
        given["groups"] = config.algorithm.groups or cap
    if own.policy in WAITING:
        cap = UNBOUNDED
    elif own.policy == "fedcompass" and cap > 1:  # a buffer of 1 stays, as for FedAsync
        cap = max(cap, clocks.num_clients)  # a group may be everyone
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
