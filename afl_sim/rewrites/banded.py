"""A convolution as one matrix product, which pays when there are few channels.

A row of the left matrix holds all inputs that a tile of neighbouring outputs reads. The right
matrix holds the kernel once for each output of the tile, as a band, and zeros elsewhere.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], dilation: Sequence[int], tile: int
) -> jax.Array:
    """Without padding, for channels last. A tile has that many outputs along the last axis."""
    *leading, taps, _, outputs = kernel.shape
    *counts, width = count_outputs(x.shape, kernel.shape, strides, dilation)
    tiles, stride = -(-width // tile), strides[-1]
    span = (tile - 1) * stride + (taps - 1) * dilation[-1] + 1
    spare = (tiles - 1) * tile * stride + span - x.shape[-2]
    margins = [(0, 0, 0)] * (x.ndim - 2) + [(0, spare, 0), (0, 0, 0)]
    x = jax.lax.pad(x, np.zeros((), x.dtype), margins)
    starts = range(0, tiles * tile * stride, tile * stride)
    x = jnp.stack([x[..., first : first + span, :] for first in starts], axis=-3)
    x = x.reshape(*x.shape[:-2], -1)
    rows = jnp.concatenate(shifted(x, leading, counts, strides[:-1], dilation[:-1]), axis=-1)
    reads = np.arange(taps)[:, None, None] * dilation[-1] + np.arange(tile) * stride
    band = (reads == np.arange(span)[:, None]).astype(x.dtype)
    matrix = jnp.einsum("...jcd,jwo->...wcod", kernel, band).reshape(rows.shape[-1], -1)
    y = rows.reshape(-1, len(matrix)) @ matrix
    return y.reshape(len(x), *counts, tiles * tile, outputs)[..., :width, :]


def count_outputs(
    shape: Sequence[int], kernel: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    axes = zip(shape[1:-1], kernel[:-2], strides, dilation, strict=True)
    return [(n - (taps - 1) * gap - 1) // stride + 1 for n, taps, stride, gap in axes]


def shifted(
    x: jax.Array,
    taps: Sequence[int],
    counts: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
) -> list[jax.Array]:
    """For each tap, what it reads for all outputs. The arguments describe the axes from 1 on."""
    parts = []
    for tap in itertools.product(*map(range, taps)):
        part, axes = x, zip(tap, counts, strides, dilation, strict=True)
        for axis, (at, count, stride, gap) in enumerate(axes, 1):
            first = at * gap
            part = jax.lax.slice_in_dim(part, first, first + (count - 1) * stride + 1, stride, axis)
        parts.append(part)
    return parts
