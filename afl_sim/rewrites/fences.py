"""Makes XLA store a value. Otherwise it computes it again within each loop that reads it."""

import jax
import jax.numpy as jnp


def stored(x: jax.Array) -> jax.Array:
    """`x` and its gradient, written to memory. A barrier alone is gone by the time of fusion."""
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, lambda x: x, jnp.zeros_like, x)
