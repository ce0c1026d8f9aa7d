"""A dense layer's products, with their operands in the order that a CPU is fastest at."""

from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.rewrites import limits
from afl_sim.rewrites.interpreter import Scope

_kept = jax.lax.optimization_barrier  # keeps XLA from folding a transposition back in


def rule(equation: Any, scope: Scope) -> list[jax.Array] | None:
    if not is_dense(equation):
        return None
    x, weights = scope.operands(equation)
    if not is_transposed(equation):
        return [dense(x, weights)]
    few = x.ndim == 2 and len(weights) < min(len(x), limits.FEW_OUTPUTS)
    return [_kept(jnp.inner(weights, x)).T] if few else None


def is_transposed(equation: Any) -> bool:
    """Whether the matrix has a row for each output."""
    return bool(equation.params["dimension_numbers"][0][1][0])


def is_dense(equation: Any) -> bool:
    """Whether it multiplies the last axis of an array by a matrix."""
    if equation.primitive.name != "dot_general" or equation.params["precision"] is not None:
        return False
    left, right, result = (atom.aval for atom in (*equation.invars, *equation.outvars))
    (summed, _), batch = equation.params["dimension_numbers"]
    plain = tuple(summed) == (left.ndim - 1,) and not any(batch) and right.ndim == 2
    alike = left.dtype == right.dtype == result.dtype and left.dtype in ("float32", "float64")
    return bool(plain and alike and left.size and right.size)


def dense(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`x @ weights`."""
    return _product(x, weights) if _is_tall(x) else x @ weights


def gradient_of_weights(x: jax.Array, gradient: jax.Array) -> jax.Array:
    x, gradient = (array.reshape(-1, array.shape[-1]) for array in (x, gradient))
    return (_kept(x.T) if _is_tall(x) else x.T) @ gradient


def _is_tall(x: jax.Array) -> bool:
    return min(x.size // x.shape[-1], x.shape[-1]) >= limits.MIN_SIDE_TRANSPOSED


_product: Any = jax.custom_vjp(lambda x, weights: x @ weights)
_product.defvjp(
    lambda x, weights: (x @ weights, (x, weights)),
    lambda saved, gradient: (gradient @ saved[1].T, gradient_of_weights(saved[0], gradient)),
)
