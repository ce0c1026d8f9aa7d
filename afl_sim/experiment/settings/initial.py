"""Version 0 from an earlier run or a file."""

import os
import pathlib
from typing import Any

import jax

from afl_sim.base import errors
from afl_sim.data.dataset import Notes
from afl_sim.experiment.checkpointing import checkpoints, packing
from afl_sim.models import weights
from afl_sim.models.task import Task, initial_model


def starting_from(task: Task, source: str, notes: Notes) -> Task:
    """Whatever the source lacks, such as new adapters, keeps its own initial value."""
    source, subject = os.path.expanduser(source), f"model.initial ({source})"
    arrays = _read_run(source) if os.path.isdir(source) else weights.load(source)
    if not arrays:
        raise errors.InputError(f"{subject} holds no array.")
    shapes = jax.eval_shape(lambda key: initial_model(task, key), jax.random.key(0))
    missing = [name for name in weights.by_name(*shapes) if name not in arrays]
    if missing and arrays.keys() <= weights.by_name(*shapes).keys():
        notes.warn(
            f"{subject} lacks {len(missing):,} of the model's arrays, which keep their initial "
            f"values: {', '.join(missing):.100}."
        )

    def init(key: jax.Array) -> Any:
        model = weights.filled(initial_model(task, key), arrays, subject)
        return model if task.has_stats else model[0]

    return task.replace(init=init)


def _read_run(folder: str) -> weights.Named:
    if not (step := checkpoints.latest(pathlib.Path(folder, "checkpoints"))):
        raise errors.InputError(f"model.initial ({folder}) is a folder without a run's checkpoint.")
    arrays, record, _ = checkpoints.load(step)
    return weights.by_name(
        *(packing.plain_tree(arrays, record, own) for own in ("params", "stats"))
    )
