"""From trained arrays to a module that predicts."""

from typing import Any

from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.clients.job import Kept, Training
from afl_sim.models import weights
from afl_sim.models.predictor import Predictor
from afl_sim.models.task import frozen_argument


def predictor(
    training: Training, initial: tuple[Tree, Tree], trained: Any, kept: Kept | None
) -> Predictor:
    if (task := training.task).module is None:
        raise errors.InputError("A predictor needs a Flax model, or a task with `module`.")
    module = task.module(*model(training, initial, trained, kept), *frozen_argument(task))
    return Predictor(module, training.data, task.postprocess)


def model(
    training: Training, initial: tuple[Tree, Tree], trained: Any, kept: Kept | None
) -> tuple[Tree, Tree]:
    """`trained` has `params` and `stats` like the `initial` ones. `kept` makes it a client's."""
    task, client = training.task, training.client
    arrays = weights.by_name(trained.params, trained.stats)
    weights.check_frozen(getattr(trained, "frozen", {}), task.frozen or {}, "The trained model")
    if missing := weights.by_name(*initial).keys() - arrays.keys():
        raise errors.InputError(f"The trained model lacks {min(missing)!r}, which this one has.")
    params, stats = weights.filled(initial, arrays, "The trained model")
    if training.models and not kept:
        raise errors.InputError("The server has several models. Name a client, to get its own.")
    if kept:
        params = client.personal(params, kept.state) if client.personal else params
        stats = kept.stats if client.keeps_stats else stats
    return params, stats


def require_shared_model(client: Any) -> None:
    if client.keeps_stats or client.for_layers:
        raise errors.InputError(
            "Each client keeps a part of this model, so the server's is not whole. Name a client."
        )
