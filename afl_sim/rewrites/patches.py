"""Any convolution as one matrix product, with a row of gathered inputs for each output."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.rewrites.banded import count_outputs
from afl_sim.rewrites.fences import stored


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], dilation: Sequence[int]
) -> jax.Array:
    """Without padding, for channels last."""
    counts, taps = count_outputs(x.shape, kernel.shape, strides, dilation), kernel.shape[:-2]
    matrix, sides = kernel.reshape(-1, kernel.shape[-1]), x.shape[1:-1]
    if math.prod(taps) == 1:
        rows = jax.lax.slice(x, (0,) * x.ndim, x.shape, (1, *strides, 1))
    else:
        grid, axes = np.indices((*counts, *taps)), len(taps)
        at = [grid[i] * strides[i] + grid[axes + i] * dilation[i] for i in range(axes)]
        places = np.ravel_multi_index(at, sides).ravel().astype(np.int32)
        firsts = jnp.arange(len(x))[:, None] * math.prod(sides)
        pixels = stored(x).reshape(-1, x.shape[-1]).at[(firsts + places).ravel()]
        rows = pixels.get(mode="promise_in_bounds", wrap_negative_indices=False)
    return (rows.reshape(-1, len(matrix)) @ matrix).reshape(len(x), *counts, -1)
