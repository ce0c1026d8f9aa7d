"""A convolution as one product with each row's patches, whose results are summed over the rows.

Whole patches of a k x k kernel take k^2 times the image's memory. This takes 2k times as much.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.rewrites.banded import count_outputs, shifted
from afl_sim.rewrites.fences import stored


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], dilation: Sequence[int]
) -> jax.Array:
    """NHWC images without padding. Rows are not dilated. Those of one stride go side by side."""
    (height, width), stride = count_outputs(x.shape, kernel.shape, strides, dilation), strides[0]
    taps, outputs = -(-len(kernel) // stride), kernel.shape[-1]
    rows = height + taps - 1
    x, kernel = stored(_resized(x, 1, rows * stride)), _resized(kernel, 0, taps * stride)
    parts = shifted(x, (stride, kernel.shape[1]), (rows, width), strides, dilation)
    matrix = kernel.reshape(taps, -1, outputs).transpose(1, 0, 2).reshape(-1, taps * outputs)
    y = jnp.concatenate(parts, axis=-1).reshape(-1, len(matrix)) @ matrix
    y = y.reshape(len(x), rows, width, taps, outputs)
    parts = [y[:, tap : tap + height, :, tap] for tap in range(taps)]
    return stored(functools.reduce(jnp.add, parts))


def _resized(x: jax.Array, axis: int, size: int) -> jax.Array:
    margins = [(0, (size - x.shape[axis]) * (dim == axis), 0) for dim in range(x.ndim)]
    return jax.lax.pad(x, np.zeros((), x.dtype), margins)
