"""What a resolved config runs, in the few words of a plan or a table."""

from typing import Any

from afl_sim.clients.client import HOOKS
from afl_sim.experiment.settings.config import Config, brought_by_algorithm, settings

_CHANGE_A_METHOD = ("algorithm.transform", "client.rule", *(f"client.{name}" for name in HOOKS))


def method(config: Config) -> str:
    """A bundled name stands alone only for the bundled method."""
    name, values = str(config.algorithm.name), settings(config)
    if config.algorithm.aggregator:
        name = "custom aggregator" + f" on {name}'s clients" * (name != "fedavg")
    if changed := departures(config):
        shown = (f"{path.partition('.')[2]}={value}" for path, (value, _) in changed.items())
        name += f" ({'; '.join(shown)})"
    parts = [_function(values[path], path) for path in _CHANGE_A_METHOD if values[path]]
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
        for path, usual in brought_by_algorithm(config).items()
        if used[path] != usual and (usual, used[path]) != ("all", config.num_clients)
    }


def schedule(config: Config) -> str:
    own = config.schedule
    if own.delays is not None:
        return "drawn delays"
    return "custom policy" if callable(own.policy) else own.policy or own.mode
