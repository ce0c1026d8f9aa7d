"""Settings that another one leaves without effect.

Where the user has set that other one, as with one flag that switches a file's mode or data, the
meaning is clear, and a warning says what is left over. Otherwise they expected it to hold, and it
is refused.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from afl_sim.base import errors
from afl_sim.experiment.settings import naming
from afl_sim.experiment.settings.config import Config, is_given, settings

_log = logging.getLogger(__name__)
_OF_CLOCKS = (
    "rate_sigma mean_latencies latency latency_per_step latency_by_label dropout availability "
    "windows concurrency max_staleness sampling weights over_selection"
)
_OF_PARTITIONS = {
    "data.alpha": ("dirichlet", "dirichlet_equal", "skewed"),
    "data.min_examples": ("dirichlet", "skewed"),
    "data.shards_per_client": ("shards",),
}
NEED_THE_DATA = {*_OF_PARTITIONS, "num_clients"}  # for what is idle among these to be known


class Idle(NamedTuple):
    where: str
    switch: str  # the setting that makes it so


def find(used: Config) -> dict[str, Idle]:
    """For a resolved config, whether or not they are set."""
    return {path: Idle(where, switch) for paths, where, switch in _rules(used) for path in paths}


def _rules(used: Config) -> Iterator[tuple[list[str], str, str]]:
    schedule, partition = used.schedule, used.data.partition
    if schedule.policy is not None:
        yield ["schedule.mode"], f"with the policy {naming.schedule(used)}", "schedule.policy"
    if schedule.arrivals is not None:
        paths = [f"schedule.{name}" for name in _OF_CLOCKS.split()]
        yield paths, "on replayed arrivals", "schedule.arrivals"
    for path, partitions in _OF_PARTITIONS.items():
        if partition not in (*partitions, None):
            yield [path], f"on the {partition} partition", "data.partition"
    if partition == "natural" and used.data.path:
        yield ["num_clients"], "where the data names its clients", "data.path"
    if used.attack.name is None:
        paths = [f"attack.{name}" for name in ("fraction", "clients", "strength", "speed")]
        yield paths, "without attack.name", "attack.name"
    if not counts_bytes(used):
        yield ["algorithm.upload_bytes"], "without count_bytes or a bandwidth", "count_bytes"
    for path, switch in (
        ("client.steps", "client.epochs"),
        ("data.name", "data.path"),
        ("model.name", "model.module"),
        ("model.name", "model.task"),
        ("schedule.rate_sigma", "schedule.mean_latencies"),
        ("eval_every", "eval_interval"),
    ):
        if is_given(used, switch):
            yield [path], f"with {switch}", switch


def has_bandwidth(config: Config) -> bool:
    rates = config.schedule.upload, config.schedule.download, config.schedule.devices
    return any(rate is not None for rate in rates)


def counts_bytes(config: Config) -> bool:
    return config.count_bytes or has_bandwidth(config)


def check(given: Config, used: Config, is_new: bool) -> None:
    values, defaults, size = settings(given), settings(Config()), used.schedule.buffer_size
    for path, (where, switch) in find(used).items():
        value = values[path]
        if value is False or np.array_equal(value, defaults[path]):
            continue
        if path == "num_clients" and value in (None, used.num_clients):
            continue
        if is_new and not is_given(given, switch, none_counts=True):
            other = f", or set {switch}" * (switch != "schedule.policy")
            problem = f"has no effect {where}. Leave it at {defaults[path]}{other}."
            raise errors.ArgumentError(path, problem)
        _log.warning("%s has no effect %s.", path, where)
    place = "with a policy" if given.schedule.policy else f"in {given.schedule.mode} mode"
    for path in ("schedule.buffer_size", "schedule.sample_size"):
        if values[path] not in (size, "all", None):
            _log.warning("%s has no effect %s, where B is %s.", path, place, size)
    for path, (value, usual) in naming.departures(used).items():
        _log.warning(
            "%s is %s here, where %s alone has %s.", path, value, used.algorithm.name, usual
        )
