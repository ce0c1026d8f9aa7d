"""Keeps XLA from fusing a computation into each of its users, and so from repeating it there."""

import jax
import jax.numpy as jnp


@jax.custom_vjp
def stored(x: jax.Array) -> jax.Array:
    """`x` and its gradient, written to memory. A barrier alone is gone by the time of fusion."""
    return through_a_branch(x)


def through_a_branch(x: jax.Array) -> jax.Array:
    """`stored` for a backward pass, which a custom derivative would close to `jax.jvp`."""
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, lambda x: x, jnp.zeros_like, x)


stored.defvjp(lambda x: (through_a_branch(x), None), lambda _, g: (through_a_branch(g),))
