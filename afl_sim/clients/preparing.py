"""From a task, its data and a client to the training that a simulation runs."""

from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.base import records
from afl_sim.base.seeding import Stream
from afl_sim.base.tracing import traced
from afl_sim.clients.client import Client
from afl_sim.clients.job import Training
from afl_sim.data import Data
from afl_sim.models.frozen import with_frozen
from afl_sim.models.layer_order import find_layers
from afl_sim.models.task import Task, initial_model, with_wide_copy


def prepare(task: Task, data: Data, client: Client, seed: int) -> tuple[Training, Any, Any]:
    """Also gives version 0: as it is stored, and in the types in which it computes."""
    with jax.default_device(records.host()):
        model = records.as_arrays(initial_model(task, records.key(jnp.uint32(seed), Stream.INIT)))
        if task.check:
            given = Training(task, data, client)
            task.check(*model, _batch(given), data, given.has_short_batches)
        task, model = with_frozen(task, model)
        task, wide = with_wide_copy(task, model)
    return for_model(Training(task, data, client), wide), wide, model


def for_model(training: Training, model: Any) -> Training:
    if not (choose := training.client.for_layers):
        return training
    return training.replace(client=choose(find_layers(training.task, model, _batch(training))))


def _batch(training: Training) -> Any:
    with traced("The data's preprocess"):
        return jax.eval_shape(training.data.preprocess, training.batch_shapes())
