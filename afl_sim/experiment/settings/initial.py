"""Version 0 from an earlier run or a file."""

import json
import os
import pathlib
from typing import Any

import jax

from afl_sim.base import errors
from afl_sim.data.dataset import Dataset, Notes
from afl_sim.experiment.checkpointing import checkpoints, packing
from afl_sim.experiment.settings.sections import ModelConfig
from afl_sim.models import weights
from afl_sim.models.task import Task, initial_model


def starting_from(task: Task, model: ModelConfig, dataset: Dataset, notes: Notes) -> Task:
    """Whatever the source lacks, such as new adapters, keeps its own initial value."""
    source, subject = os.path.expanduser(str(model.initial)), f"model.initial ({model.initial})"
    arrays = _read_run(source) if os.path.isdir(source) else weights.load(source)
    if not arrays:
        raise errors.InputError(f"{subject} holds no array.")
    facts = read_facts(source)
    if not facts.get("has_server_model", True):
        raise errors.InputError(
            f"{subject} has trained no single model at its server. Give a client's, from "
            "run.export(file, client=...)."
        )
    frozen = facts.get("frozen") or {}
    for kind, ours, theirs in (
        ("classes or characters", dataset.class_names or dataset.vocabulary, "class_names"),
        ("features", dataset.feature_names, "feature_names"),
    ):
        if ours and facts.get(theirs) and list(ours) != facts[theirs] and not model.transfer:
            raise errors.InputError(
                f"{subject} has learnt other {kind}, {facts[theirs]!r:.100}, than these, "
                f"{list(ours)!r:.100}. To learn the new ones from it, set model.transfer."
            )
    shapes = jax.eval_shape(lambda key: initial_model(task, key), jax.random.key(0))
    named = weights.by_name(*shapes)
    missing = [name for name in named if name not in arrays and name not in frozen]
    if missing and arrays.keys() <= named.keys():
        notes.warn(
            f"{subject} lacks {len(missing):,} of the model's arrays, which keep their initial "
            f"values: {', '.join(missing):.100}."
        )

    def init(key: jax.Array) -> Any:
        model = weights.filled(initial_model(task, key), arrays, subject)
        if not isinstance(key, jax.core.Tracer):
            weights.check_frozen(frozen, weights.by_name(*model), subject)
        return model if task.has_stats else model[0]

    return task.replace(init=init)


def read_facts(source: str) -> dict[str, Any]:
    source = os.path.expanduser(source)
    with errors.reading(source, "a run or its export"):
        if os.path.isdir(source):
            return dict(json.loads(pathlib.Path(source, "config.json").read_bytes()))
        return dict(json.loads(weights.read_metadata(source).get("afl_sim", "{}")))


def _read_run(folder: str) -> weights.Named:
    if not (step := checkpoints.latest(pathlib.Path(folder, "checkpoints"))):
        raise errors.InputError(f"model.initial ({folder}) is a folder without a run's checkpoint.")
    arrays, record, _ = checkpoints.load(step)
    params, stats = (packing.plain_tree(arrays, record, name) for name in ("params", "stats"))
    return weights.by_name(params, stats)
