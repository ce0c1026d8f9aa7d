"""Rows of dense arrays, read and written so that XLA copies no whole array, in a gradient either.

It copies one wherever a read could come after a write, as happens when it fuses the read into
later work.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from afl_sim.base.records import Tree
from afl_sim.drivers import loops

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def take(store: Tree, slots: jax.Array) -> Tree:
    """A gather's gradient is added in place, and that of a slice is not."""
    return jax.tree.map(lambda rows: jnp.asarray(rows).at[slots].get(**_IN_BOUNDS), store)


def take_to_replace(store: Tree, slot: jax.Array) -> tuple[Tree, jax.Array]:
    """One row, and the slot to `put` its successor in, which is known only after the read."""
    row = jax.tree.map(lambda rows: rows[0], take(store, slot[None]))
    return _fenced((row, slot)) if jax.tree.leaves(row) else (row, slot)


def put(store: Tree, slot: jax.Array, row: Tree) -> Tree:
    def leaf(rows: jax.Array, x: jax.Array) -> jax.Array:
        write = _put_floats if jnp.issubdtype(rows.dtype, jnp.floating) else loops.put
        return write(rows, x, slot)

    return jax.tree.map(leaf, store, row)


_put_floats = jax.custom_jvp(loops.put)


@_put_floats.defjvp
def _put_tangents(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """As an addition, whose transpose writes only what it has read."""
    (rows, x, _), slots = tangents, primals[2][None]
    change = _fenced(x[None] - take(rows, slots))
    return _put_floats(*primals), rows.at[slots].add(change, **_IN_BOUNDS)


def _fenced(tree: Tree) -> Tree:
    """Nothing is fused across a branch. A barrier alone is gone by the time of fusion."""
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, lambda same: same, optax.tree.zeros_like, tree)
