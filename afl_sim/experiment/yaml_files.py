"""Configs from the YAML files of the PyTorch AFL-Sim, with its defaults."""

import contextlib
import logging
import pathlib
from typing import Any

from afl_sim.base import errors, tables
from afl_sim.experiment.settings.config import Config, accepted, assign

_log = logging.getLogger(__name__)

_RULES = {"disabled": "plain", "models": "area", "gradients": "mifa"}
_WORKERS = errors.whole(0, 10**4)
# Each of its keys, with the default, and our setting or else what it accepts. Those of 1.0.0 lack
# duration_sim_units, stress_test, optimization.num_workers and the model mobilenet_v2.
_KEYS: dict[str, tuple[Any, str | errors.Accepts]] = {
    "data.dataset": ("mnist", errors.one_of(["mnist", "fashion_mnist", "cifar10", "cifar100"])),
    "data.dirichlet_alpha": (0.1, "data.alpha"),
    "data.split_seed": (42, "data.seed"),
    "simulation.num_clients": (10, "num_clients"),
    "simulation.duration_sim_units": (None, "stop.time"),
    "simulation.timeout_seconds": (300.0, "timeout"),
    "simulation.client_rate_std": (1.0, "schedule.rate_sigma"),
    "simulation.rate_seed": (42, "schedule.seed"),
    "simulation.torch_seed": (42, "seed"),
    "simulation.device": ("auto", errors.one_of(["auto", "cpu", "cuda", "mps"])),
    "model.model_name": ("cnn", errors.one_of(["cnn", "logreg", "resnet18", "mobilenet_v2"])),
    "model.stress_test": (False, errors.BOOLEAN),
    "mem_strategy.type": ("disabled", errors.one_of(_RULES)),
    "comm_strategy.type": ("async", "schedule.mode"),
    "comm_strategy.buffer_size": (3, "schedule.buffer_size"),
    "comm_strategy.sample_size": (3, "schedule.sample_size"),
    "optimization.learning_rate": (0.1, errors.POSITIVE),
    "optimization.weight_decay": (0.0, "client.weight_decay"),
    "optimization.num_local_steps": (100, "client.steps"),
    "optimization.batch_size": (32, "client.batch_size"),
    "optimization.num_workers": (0, _WORKERS),
    "checkpoints.interval_seconds": (400.0, "checkpoint.interval_seconds"),
    "checkpoints.keep_best": (False, "checkpoint.keep_best"),
    "visualization.visualize_data_split": (False, errors.BOOLEAN),
    "visualization.visualize_client_arrivals": (False, errors.BOOLEAN),
    "evaluation.batch_size": (32, "eval_batch_size"),
    "evaluation.num_workers": (0, _WORKERS),
}
_MODELS = {
    "cnn": "cnn has GroupNorm with 2 groups and dropout 0.25, where it has 8 and 0.5",
    "resnet18": "resnet18 has GroupNorm with 2 groups, where its 1.0.0 has channels / 16",
}


def is_yaml(path: tables.Path) -> bool:
    return pathlib.Path(path).suffix.lower() in (".yaml", ".yml")


def load(path: tables.Path, learning_rate: float | None = None) -> Config:
    """`learning_rate` replaces the file's. It is in that simulator's terms, as its --lr is."""
    given, config = _read(path), Config()
    if learning_rate is not None:
        given["optimization.learning_rate"] = learning_rate
    values = {key: given.get(key, default) for key, (default, _) in _KEYS.items()}
    for key, (_, target) in _KEYS.items():
        accepts = accepted()[target] if isinstance(target, str) else target
        try:
            accepts.check(**{key: values[key]})
        except errors.ArgumentError as error:
            raise errors.InputError(f"{path}: {error}") from None
        if isinstance(target, str):
            assign(config, target, values[key])
    schedule, is_sync = config.schedule, config.schedule.mode == "sync"
    if (idle := f"comm_strategy.{'buffer' if is_sync else 'sample'}_size") in given:
        raise errors.InputError(f"{path}: {idle} does not go with the type {schedule.mode}.")
    size = schedule.sample_size if is_sync else schedule.buffer_size
    schedule.buffer_size = schedule.sample_size = size
    config.data.name, config.data.partition = values["data.dataset"], "dirichlet"
    config.data.min_examples = config.client.batch_size
    config.model.name = values["model.model_name"]
    config.model.normalize = not values["model.stress_test"]
    config.algorithm.name, config.stop.rounds = _RULES[values["mem_strategy.type"]], None
    config.client.learning_rate = values["optimization.learning_rate"] / config.num_clients
    config.plots = any(value for key, value in values.items() if key.startswith("visualization."))
    _log.warning("%s is read as a config of the PyTorch AFL-Sim. Here:", path)
    for line in _differences(config, values):
        _log.warning("- %s.", line)
    return config


def _read(path: tables.Path) -> dict[str, Any]:
    import yaml

    with errors.reading(path, "YAML"):
        try:
            sections = yaml.safe_load(pathlib.Path(path).read_bytes()) or {}
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None
    names = {key.partition(".")[0] for key in _KEYS}
    if not isinstance(sections, dict):
        raise errors.InputError(f"{path}: must hold sections, such as data: and simulation:.")
    given = {}
    for section, group in sections.items():
        if section not in names or not isinstance(group or {}, dict):
            hint = errors.suggestion(section, names - {section})
            raise errors.InputError(f"{path}: {section} is not a section with keys.{hint}")
        for name, value in (group or {}).items():
            if (key := f"{section}.{name}") not in _KEYS:
                hint = errors.suggestion(key, _KEYS)
                raise errors.InputError(f"{path}: there is no key {key}.{hint}")
            if value is not None:
                given[key] = _like(value, _KEYS[key][0])
    return given


def _like(value: Any, default: Any) -> Any:
    """YAML takes 1e-3 for text."""
    if isinstance(default, str):
        return value.lower() if isinstance(value, str) else value
    with contextlib.suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    is_whole = type(default) is int and isinstance(value, float) and value.is_integer()
    return int(value) if is_whole else value


def _differences(config: Config, values: dict[str, Any]) -> list[str]:
    rate, device = values["optimization.learning_rate"], values["simulation.device"]
    lines = [
        f"its learning rate {rate:g} is client.learning_rate={config.client.learning_rate:g}, for "
        f"the same step with these {config.num_clients:,} clients",
        "the same seeds draw another partition, other arrivals, other initial weights and batches",
        "the initial weights have Flax's distributions, where it has PyTorch's",
    ]
    if config.stop.time is None:
        lines.append(
            f"as there, only the timeout of {config.timeout:g} s ends the run, so its length "
            "depends on the machine: to compare runs, set stop.time or stop.rounds"
        )
    if config.checkpoint.keep_best:
        lines.append(
            "no best model is kept unless data.validation_fraction is set, as none is chosen on "
            "the test set"
        )
    lines += [_MODELS[config.model.name]] if config.model.name in _MODELS else []
    if device != "auto":
        lines.append(
            f"the device {device} is not asked for, as JAX chooses: see the line execution"
        )
    return lines
