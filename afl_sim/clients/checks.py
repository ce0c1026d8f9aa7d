"""Finds, before any training, the mistakes that would not fail but give wrong numbers."""

import logging
import re
from typing import Any

import jax

from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.base.tracing import traced
from afl_sim.clients.job import Training
from afl_sim.data.dataset import Batch
from afl_sim.models import broadcasts
from afl_sim.models.task import example_losses, example_metrics

_log = logging.getLogger(__name__)


def check_training(training: Training, model: tuple[Tree, Tree]) -> None:
    task, client, data = training.task, training.client, training.data
    for name in ("update_state", "personal"):
        if getattr(client, name) and not client.init_state:
            raise errors.InputError(f"client.{name} needs client.init_state.")

    def scores(model: tuple[Tree, Tree], batch: Batch) -> Any:
        with traced("The data's preprocess"):
            batch = data.preprocess(batch)
        losses, _ = example_losses(task, *model, batch, jax.random.key(0))
        return losses, task.metrics and example_metrics(task, *model, batch)

    batch = training.batch_shapes(client.batch_size)
    broadcasts.check("The loss or a metric", scores, model, batch)
    names = " ".join(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model[1]))
    short = client.epochs is not None and (data.sizes % client.batch_size).any()
    if short and re.search(r"\b(mean|var|batch_stats)\b", names):
        _log.warning(
            "With client.epochs, a short last batch is filled with repeats of its examples. They "
            "have no weight in the loss, but BatchNorm counts them in that batch's statistics. "
            "client.steps has no short batches."
        )
