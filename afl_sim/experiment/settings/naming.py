"""What a resolved config runs, in the few words of a plan or a table."""

from typing import Any

import numpy as np

from afl_sim import algorithms
from afl_sim.base.declarations import HOOK
from afl_sim.experiment.settings.config import Config, method_defaults, settings, tagged
from afl_sim.topologies.settings import GRAPHS


def method(config: Config) -> str:
    """A bundled name stands alone only for the bundled method."""
    name, values = str(config.algorithm.name), settings(config)
    if config.algorithm.aggregator:
        is_default = name == algorithms.DEFAULT_FOR_A_RULE.__name__
        name = "custom aggregator" if is_default else f"custom aggregator on {name}'s clients"
    if changed := departures(config):
        shown = (f"{path.partition('.')[2]}={value}" for path, (value, _) in changed.items())
        name += f" ({'; '.join(shown)})"
    hooks = sorted(tagged(HOOK), key=lambda path: path.startswith("client."))
    parts = [_function(values[path], path) for path in hooks if values[path]]
    return " + ".join([name, *parts, *["error feedback"] * config.algorithm.error_feedback])


def _function(function: Any, path: str) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else path


def departures(config: Config) -> dict[str, tuple[Any, Any]]:
    """The settings that differ from their algorithm's defaults, with both values."""
    used = settings(config)
    if config.client.epochs:
        used["client.steps"] = f"{config.client.epochs} epochs"
    return {
        path: (getattr(used[path], "__name__", used[path]), usual)
        for path, usual in method_defaults(config).items()
        if not np.array_equal(used[path], config.num_clients if usual == "all" else usual)
        and not np.array_equal(used[path], usual)
    }


def schedule(config: Config) -> str:
    if config.schedule.delays is not None:
        return "drawn delays"
    policy = config.schedule.policy
    return "custom policy" if callable(policy) else policy or config.schedule.mode


def topology(config: Config) -> str | None:
    """As in `ring`, or `4 edges`."""
    edges, graph = config.topology.edges, config.topology.graph
    if graph is not None:
        return graph if isinstance(graph, str) and graph in GRAPHS else "custom graph"
    if edges is None:
        return None
    count = f"{edges} edge{'s' * (edges != 1)}" if isinstance(edges, int) else "edges"
    return f"{count} and {'an async' if config.topology.cloud_mode == 'async' else 'a sync'} cloud"
