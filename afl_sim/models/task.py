"""What is learned: a model with its loss and metrics, as plain functions."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.base import errors
from afl_sim.base.records import Record, Tree
from afl_sim.data.dataset import Batch


@dataclasses.dataclass(frozen=True)
class Task(Record):
    """Jittable functions that define a learning problem. `afl.flax_task` makes them for a model.

    Losses and metrics have one value for each example; any further axes are averaged.

    Attributes:
        init: `key -> params`.
        loss: `(params, batch, key) -> losses`.
        metrics: `(params, batch) -> {name: values}`, reported as `test_<name>`. Unless it
            gives a `loss`, the training loss is reported too.
        has_stats: whether the model has state that is not trained, such as BatchNorm's. Then
            the functions are `key -> (params, stats)`, `(params, stats, batch, key) ->
            (losses, stats)` and `(params, stats, batch) -> {name: values}`.

    Example:
        >>> task = Task(
        ...     init=lambda key: jnp.zeros(3),
        ...     loss=lambda w, batch, key: (batch["x"] @ w - batch["y"]) ** 2,
        ... )
    """

    init: Callable[..., Any]
    loss: Callable[..., Any]
    metrics: Callable[..., Mapping[str, jax.Array]] | None = None
    has_stats: bool = False


def initial_model(task: Task, key: jax.Array) -> tuple[Tree, Tree]:
    return task.init(key) if task.has_stats else (task.init(key), None)


def example_losses(
    task: Task, params: Tree, stats: Tree, batch: Batch, key: jax.Array
) -> tuple[jax.Array, Tree]:
    if task.has_stats:
        losses, stats = task.loss(params, stats, batch, key)
    else:
        losses = task.loss(params, batch, key)
    return _per_example("loss", losses, batch), stats


def example_metrics(task: Task, params: Tree, stats: Tree, batch: Batch) -> dict[str, jax.Array]:
    model = (params, stats) if task.has_stats else (params,)
    metrics = dict(task.metrics(*model, batch)) if task.metrics else {}
    if "loss" not in metrics:
        metrics["loss"], _ = example_losses(task, params, stats, batch, jax.random.key(0))
    return {name: _per_example(name, values, batch) for name, values in metrics.items()}


def _per_example(name: str, values: jax.Array, batch: Batch) -> jax.Array:
    size = len(jax.tree.leaves(batch)[0])
    if jnp.shape(values)[:1] != (size,):
        raise errors.InputError(
            f"The task's {name} must have one value for each of a batch's {size} examples, but "
            f"has the shape {jnp.shape(values)}. Leave out the mean."
        )
    return jnp.reshape(values, (size, -1)).mean(axis=1)
