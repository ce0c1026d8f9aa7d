"""Makes XLA store a value. Otherwise it computes it again within each loop that reads it."""

import jax
import optax

from afl_sim.base.records import Tree


def stored(x: Tree) -> Tree:
    """`x` and its gradient, written to memory. A barrier alone is gone by the time of fusion."""
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, lambda x: x, optax.tree.zeros_like, x)
