"""Large sums over leading axes as products with ones. XLA takes one column at a time."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.rewrites import limits
from afl_sim.rewrites.interpreter import Scope


def rule(equation: Any, scope: Scope) -> list[jax.Array] | None:
    given, axes = equation.invars[0].aval, sorted(equation.params["axes"])
    leading = 0 < len(axes) < given.ndim and axes == list(range(len(axes)))
    if not leading or given.dtype != "float32" or given.size < limits.MIN_SUMMED_BY_PRODUCT:
        return None
    rows = scope.read(equation.invars[0]).reshape(math.prod(given.shape[: len(axes)]), -1)
    return [(jnp.ones(len(rows), rows.dtype) @ rows).reshape(given.shape[len(axes) :])]
