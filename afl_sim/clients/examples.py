"""A client's own examples inside a job, for the hooks that need more than a step's batch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.data.dataset import Batch
from afl_sim.data.federated import Data
from afl_sim.models.passes import NotRunError, Pass

_ROWS_WITHOUT_A_MODEL = 1024  # at a time


class NotHeldError(Exception):
    """A hook reads examples beyond its batch, and the simulation was put together without them."""


class Holdings(NamedTuple):
    """All training examples, and which of them each client holds."""

    examples: Any
    order: Any  # of the examples, by client
    ends: Any  # of each client's, in that order

    @classmethod
    def of(cls, data: Data) -> "Holdings":
        return cls(data.train, *data.by_client)

    def rows(self, client: Any, size: Any, places: jax.Array) -> Batch:
        indices = self.order[self.ends[client] - size + places % size]
        return {name: array[indices] for name, array in self.examples.items()}


def mean(
    function: Callable[[Pass], Tree],
    pass_over: Callable[[jax.Array, bool], Pass],
    size: Any,
    largest: int,
    batch_size: int,
) -> tuple[Tree, bool]:
    """Over the first `size` places, a batch at a time. Also tells whether the model had to run.

    `pass_over(places, with_model)` gives the pass. A loop of fixed length can be differentiated.
    """

    def sums(places: jax.Array, with_model: bool) -> tuple[Tree, jax.Array]:
        weights = (seen := pass_over(places, with_model)).weights

        def total(values: Any) -> jax.Array:
            if jnp.shape(values)[:1] != places.shape:
                raise errors.InputError(
                    f"The function of local.mean must give a row for each of {len(places)} "
                    f"examples, not the shape {jnp.shape(values)}. Leave out the mean."
                )
            column = weights.reshape(-1, *[1] * (values.ndim - 1))
            return (column * jnp.where(column > 0, values, 0)).sum(axis=0)

        return jax.tree.map(total, function(seen)), weights.sum()

    try:
        places, with_model = jnp.arange(min(largest, _ROWS_WITHOUT_A_MODEL)), False
        shapes = jax.eval_shape(lambda: sums(places, False))
    except NotRunError:
        places, with_model = jnp.arange(min(largest, batch_size)), True
        shapes = jax.eval_shape(lambda: sums(places, True))

    @jax.checkpoint
    def add(turn: jax.Array, so_far: Tree) -> Tree:
        first = turn * len(places)
        more = lambda: optax.tree.add(so_far, sums(first + places, with_model))  # noqa: E731
        return jax.lax.cond(first < size, more, lambda: so_far)

    turns = math.ceil(largest / len(places))
    totals, weight = jax.lax.fori_loop(0, turns, add, optax.tree.zeros_like(shapes))
    return jax.tree.map(lambda total: total / jnp.where(weight > 0, weight, 1), totals), with_model
