"""Matrix products, with their operands in the order that a CPU is fastest at."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.rewrites import limits
from afl_sim.rewrites.fences import stored
from afl_sim.rewrites.interpreter import Scope

_kept = jax.lax.optimization_barrier  # keeps XLA from folding a transposition back in


def rule(equation: Any, scope: Scope) -> list[jax.Array] | None:
    """For a dense layer with few outputs, whose matrix has a row for each."""
    if not (is_dense(equation) and is_transposed(equation)):
        return None
    x, weights = scope.operands(equation)
    few = x.ndim == 2 and len(weights) < min(len(x), limits.FEW_OUTPUTS)
    return [_kept(jnp.inner(weights, x)).T] if few else None


def gradient_rule(equation: Any, scope: Scope) -> list[jax.Array] | None:
    """XLA has a fast product only for a left operand whose last axis is summed.

    A gradient's sums over examples run over the first axes of both, so the smaller is transposed.
    """
    (summed, batch), operands = equation.params["dimension_numbers"], scope.operands(equation)
    kinds = {atom.aval.dtype.name for atom in (*equation.invars, *equation.outvars)}
    count, smallest = len(batch[0]), min(x.size for x in operands)
    if kinds != {"float32"} or not 0 < smallest < limits.MAX_VALUES_TRANSPOSED:
        return None
    if any(axes != tuple(range(count)) for axes in batch):
        return None
    if any(axes != tuple(range(count, count + len(summed[0]))) for axes in summed):
        return None
    stack, length = operands[0].shape[:count], math.prod(operands[0].shape[i] for i in summed[0])
    left, right = (x.reshape(*stack, length, -1) for x in operands)
    width = max(left.shape[-1], right.shape[-1])
    if length < limits.MIN_SUMMED_TRANSPOSED and width < limits.MIN_WIDTH_TRANSPOSED:
        return None
    # Without a fence, XLA would fold a transposition of the result back into the product.
    if left.size <= right.size:
        product = stored(_kept(left.mT) @ right)
    else:
        product = stored(_kept(right.mT) @ left).mT
    return [product.reshape(equation.outvars[0].aval.shape)]


def is_transposed(equation: Any) -> bool:
    """Whether the matrix has a row for each output."""
    return bool(equation.params["dimension_numbers"][0][1][0])


def is_dense(equation: Any) -> bool:
    """Whether it multiplies the last axis of an array by a matrix. A CPU has one precision."""
    if equation.primitive.name != "dot_general":
        return False
    left, right, result = (atom.aval for atom in (*equation.invars, *equation.outvars))
    (summed, _), batch = equation.params["dimension_numbers"]
    plain = tuple(summed) == (left.ndim - 1,) and not any(batch) and right.ndim == 2
    alike = left.dtype == right.dtype == result.dtype and left.dtype in ("float32", "float64")
    return bool(plain and alike and left.size and right.size)
