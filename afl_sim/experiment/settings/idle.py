"""Settings that another one leaves without effect.

Where the user has set that other one, as with one flag that switches a file's mode or data, the
meaning is clear, and a warning says what is left over. Otherwise they expected it to hold, and it
is refused.
"""

import logging
from typing import NamedTuple

from afl_sim.base import errors
from afl_sim.base.declarations import Idle
from afl_sim.experiment.settings import naming
from afl_sim.experiment.settings.config import Config, changed, is_given, settings, tags

_log = logging.getLogger(__name__)


class Cause(NamedTuple):
    where: str
    switch: str  # the setting that makes it so


def find(used: Config) -> dict[str, Cause]:
    """The settings with an `Idle` tag that holds in a resolved config, be they set or not."""
    idle = [(path, tag) for path, found in tags().items() for tag in found if isinstance(tag, Idle)]
    return {path: cause for path, tag in idle if (cause := _cause(tag, used))}


def needs_the_data(path: str) -> bool:
    """For it to be known whether that setting is idle."""
    return any(tag.endswith((" partition", " its clients")) for tag in tags().get(path, ()))


def _cause(where: str, used: Config) -> Cause | None:
    partition, last = used.data.partition, where.split()[-1]
    if where == "with schedule.policy":
        where = f"with the policy {naming.schedule(used)}"
    holds, switch = {
        "partition": (where == f"on the {partition} partition", "data.partition"),
        "clients": (partition == "natural" and used.data.path, "data.path"),
        "arrivals": (used.schedule.arrivals, "schedule.arrivals"),
        "bandwidth": (not counts_bytes(used), "count_bytes"),
    }.get(last) or (is_given(used, last) == where.startswith("with "), last)
    return Cause(where, switch) if holds else None


def has_bandwidth(config: Config) -> bool:
    rates = config.schedule.upload, config.schedule.download, config.schedule.devices
    to_cloud = config.topology.edge_bandwidth if config.topology.edges is not None else None
    return any(rate is not None for rate in (*rates, to_cloud))


def counts_bytes(config: Config) -> bool:
    return config.count_bytes or has_bandwidth(config)


def check(given: Config, used: Config, is_new: bool) -> None:
    values, defaults, size = settings(given), settings(Config()), used.schedule.buffer_size
    others = changed(given)
    for path, (where, switch) in find(used).items():
        agrees = path == "num_clients" and values[path] in (None, used.num_clients)
        if path not in others or agrees:
            continue
        if is_new and not is_given(given, switch, none_counts=True):
            other = f", or set {switch}" * (switch != "schedule.policy")
            problem = f"has no effect {where}. Leave it at {defaults[path]}{other}."
            raise errors.ArgumentError(path, problem)
        _log.warning("%s has no effect %s.", path, where)
    place = "with a policy" if given.schedule.policy else f"in {given.schedule.mode} mode"
    for path in ("schedule.buffer_size", "schedule.sample_size"):
        if values[path] not in (size, "all", None) and used.topology.graph is None:
            _log.warning("%s has no effect %s, where B is %s.", path, place, size)
    name = used.algorithm.name
    for path, (value, usual) in naming.departures(used).items():
        _log.warning("%s is %s here, where %s alone has %s.", path, value, name, usual)
