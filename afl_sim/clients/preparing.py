"""From a task, its data and a client to the training that a simulation runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base import errors, records
from afl_sim.base.records import Tree
from afl_sim.base.seeding import Stream
from afl_sim.base.tracing import traced
from afl_sim.clients.client import Client
from afl_sim.clients.job import Training
from afl_sim.data import Data
from afl_sim.data.dataset import Batch
from afl_sim.models import broadcasts, filler
from afl_sim.models import task as tasks
from afl_sim.models.frozen import with_frozen
from afl_sim.models.layer_order import find_layers
from afl_sim.models.task import REAL, Task, example_losses, example_metrics


def prepare(task: Task, data: Data, client: Client, seed: int) -> tuple[Training, Any, Any]:
    """Also gives version 0: as it is stored, and in the types in which it computes."""
    with jax.default_device(records.host()):
        key = records.key(jnp.uint32(seed), Stream.INIT)
        model = records.as_arrays(tasks.initial_model(task, key))
        if task.check:
            given = Training(task, data, client)
            task.check(*model, _batch(given), data, given.has_short_batches)
        task, model = with_frozen(task, model)
        task, wide = tasks.with_wide_copy(task, model)
    _check(training := for_model(Training(task, data, client), wide), wide)
    return training, wide, model


def for_model(training: Training, model: Any) -> Training:
    if not (choose := training.client.for_layers):
        return training
    return training.replace(client=choose(find_layers(training.task, model, _batch(training))))


def _batch(training: Training) -> Any:
    with traced("The data's preprocess"):
        return jax.eval_shape(training.data.preprocess, training.batch_shapes())


def _check(training: Training, model: tuple[Tree, Tree]) -> None:
    """Finds the mistakes that would not fail, but give wrong numbers."""
    task, client, data = training.task, training.client, training.data
    for name in ("update_state", "personal"):
        if getattr(client, name) and not client.init_state:
            raise errors.InputError(f"client.{name} needs client.init_state.")

    def scores(model: tuple[Tree, Tree], batch: Batch) -> Any:
        with traced("The data's preprocess"):
            batch = data.preprocess(batch)
        losses, _ = example_losses(task, *model, batch, jax.random.key(0))
        return losses, task.metrics and example_metrics(task, *model, batch)

    batch = training.batch_shapes()
    broadcasts.check("The loss or a metric", scores, model, batch)
    if training.has_short_batches:
        _check_short_batches(training, model)


def _check_short_batches(training: Training, model: tuple[Tree, Tree]) -> None:
    """A short batch is filled up, so that one kernel serves all. The filler must not show."""
    task, data, size = training.task, training.data, training.batch_size
    count = size // 2

    @jax.jit
    def outcome(model: tuple[Tree, Tree], frozen: Tree, batch: Batch) -> Tree:
        batch = data.preprocess(batch)
        if task.has_stats:
            batch = {**batch, REAL: np.arange(size) < count}
        losses, stats = example_losses(task, *model, batch, jax.random.key(0), frozen)
        return losses[:count], stats

    rows = np.linspace(0, len(data.clients) - 1, 2 * size).astype(int)
    first, second = (
        outcome(model, task.frozen, {key: x[some] for key, x in data.train.items()})
        for some in (rows[:size], np.append(rows[:count], rows[size + count :]))
    )
    pairs = zip(*(map(records.to_host, jax.tree.leaves(x)) for x in (first, second)), strict=True)
    if not all(np.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in pairs):
        raise errors.InputError(filler.LEAKS)
