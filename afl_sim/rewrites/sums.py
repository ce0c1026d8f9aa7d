"""Large sums, for which XLA would take one column at a time."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.rewrites import limits
from afl_sim.rewrites.interpreter import Scope


def rule(equation: Any, scope: Scope) -> list[jax.Array] | None:
    return _split(equation, scope) or _as_product(equation, scope)


def _as_product(equation: Any, scope: Scope) -> list[jax.Array] | None:
    """A sum over leading axes, as in a bias's gradient, is a product with ones."""
    given, axes = equation.invars[0].aval, sorted(equation.params["axes"])
    leading = 0 < len(axes) < given.ndim and axes == list(range(len(axes)))
    if not leading or given.dtype != "float32" or given.size < limits.MIN_SUMMED_BY_PRODUCT:
        return None
    rows = scope.read(equation.invars[0]).reshape(math.prod(given.shape[: len(axes)]), -1)
    return [(jnp.ones(len(rows), rows.dtype) @ rows).reshape(given.shape[len(axes) :])]


def _split(equation: Any, scope: Scope) -> list[jax.Array] | None:
    """A sum over a short last axis and others, as in GroupNorm, takes the others first."""
    given, axes = equation.invars[0].aval, sorted(equation.params["axes"])
    apart = len(axes) > 1 and axes[-1] == given.ndim - 1 and axes[-2] != given.ndim - 2
    if (
        not apart
        or given.shape[-1] >= limits.SHORT_AXIS
        or given.size < limits.MIN_SUMMED_BY_PRODUCT
    ):
        return None
    partial = jax.lax.reduce_sum(scope.read(equation.invars[0]), tuple(axes[:-1]))
    return [jax.lax.optimization_barrier(partial).sum(axis=-1, dtype=given.dtype)]
