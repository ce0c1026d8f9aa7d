"""Large sums, for which XLA would take one column at a time."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.rewrites import limits
from afl_sim.rewrites.interpreter import Scope


def rule(equation: Any, scope: Scope) -> list[jax.Array] | None:
    given, axes = equation.invars[0].aval, sorted(equation.params["axes"])
    if given.size < limits.MIN_SUMMED_BY_PRODUCT:
        return None
    (x,) = scope.operands(equation)
    # A sum over a short last axis and others, as in GroupNorm, takes the others first.
    apart = len(axes) > 1 and axes[-1] == given.ndim - 1 and axes[-2] != given.ndim - 2
    if apart and given.shape[-1] < limits.SHORT_AXIS:
        partial = jax.lax.reduce_sum(x, tuple(axes[:-1]))
        return [jax.lax.optimization_barrier(partial).sum(axis=-1, dtype=given.dtype)]
    # A sum over leading axes, as in a bias's gradient, is a product with ones.
    leading = 0 < len(axes) < given.ndim and axes == list(range(len(axes)))
    if leading and given.dtype == "float32":
        rows = x.reshape(math.prod(given.shape[: len(axes)]), -1)
        return [(jnp.ones(len(rows), rows.dtype) @ rows).reshape(given.shape[len(axes) :])]
    return None
