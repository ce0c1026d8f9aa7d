"""The mean loss over all training examples, and its gradient's squared norm."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.base.records import Tree
from afl_sim.clients.job import Training
from afl_sim.data.dataset import Batch
from afl_sim.models.task import example_metrics, example_weights

Sums = tuple[Any, Any, Tree]  # of the weights, the losses and their gradients


def batches(count: int, size: int) -> np.ndarray:
    """Rows of indices. Those from `count` on fill the last row up, and do not count."""
    size = min(size, count)
    return np.arange(-(-count // size) * size).reshape(-1, size)


def zeros(params: Tree) -> Sums:
    zero = np.zeros((), jnp.result_type(float))
    return zero, zero, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), params)


def add(
    training: Training, sums: Sums, model: Any, batch: Batch, counts: Any, consts: Tree
) -> Sums:
    """`counts` says of each example whether it does."""
    batch = training.data.preprocess(batch)
    given = example_weights(training.task, batch)
    weights = counts * (1.0 if given is None else given)

    def total(params: Tree) -> jax.Array:
        losses = example_metrics(training.task, params, model[1], batch, consts["frozen"])["loss"]
        return (weights * losses).sum()

    return optax.tree.add(sums, (weights.sum(), *jax.value_and_grad(total)(model[0])))


def columns(sums: Sums) -> dict[str, Any]:
    weight, loss, gradient = sums
    squares = sum(((leaf / weight) ** 2).sum() for leaf in jax.tree.leaves(gradient))
    return {"full_loss": loss / weight, "grad_norm_sq": squares}
