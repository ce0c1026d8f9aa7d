"""A loop inside a kernel over any number of items up to a fixed width.

A call into JAX costs as much as a small model's arithmetic, so several items go into one. With a
fixed width, one compilation serves any number, and an item gets the same bits in any company.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from afl_sim.records import Tree

Item = TypeVar("Item")


def pad(items: list[Item], width: int) -> list[Item]:
    return items + items[:1] * (width - len(items))


def stack(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def unstack(tree: Tree, width: int) -> list[Tree]:
    return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(width)]


def row(tree: Tree, index: jax.Array) -> Tree:
    """Unlike `x[index]`, it spends nothing on negative indices."""
    take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda x: take(x, index, keepdims=False), tree)


def scan_first(
    count: jax.Array,
    body: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    items: Tree,
    platform: str,
) -> tuple[Tree, list[Tree]]:
    """`lax.scan` over the first `count` rows of `items`. Only their outputs mean anything."""
    width, body = len(jax.tree.leaves(items)[0]), jax.jit(body)  # one trace serves every use
    traced = isinstance(count, jax.core.Tracer)  # not under jax.disable_jit, which is for debugging
    if platform != "cpu" or not traced:
        # An accelerator would ask the host at each turn of a loop whose length it does not know.
        outputs = []
        for index, item in enumerate(unstack(items, width if traced else int(count))):
            after, output = body(carry, item)
            carry = optax.tree.where(index < count, after, carry)
            outputs.append(output)
        return carry, outputs

    def turn(index: jax.Array, loop: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        carry, output = body(loop[0], row(items, index))
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)
        return carry, jax.tree.map(lambda rows, x: put(rows, x, index, 0), loop[1], output)

    _, shapes = jax.eval_shape(body, carry, row(items, count))
    blank = jax.tree.map(lambda x: jnp.zeros((width, *x.shape), x.dtype), shapes)
    carry, stacked = jax.lax.fori_loop(0, count, turn, (carry, blank))
    return carry, unstack(stacked, width)
