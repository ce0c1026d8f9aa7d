"""A depthwise convolution as a sum of shifted slices, and so its gradients."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.rewrites.banded import count_outputs, shifted
from afl_sim.rewrites.fences import stored


def convolve(x: jax.Array, kernel: jax.Array, strides: Any, dilation: Any) -> jax.Array:
    """Without padding, for channels last."""
    x = stored(jnp.repeat(x, kernel.shape[-1] // x.shape[-1], axis=-1))
    return _convolve(x, kernel, tuple(strides), tuple(dilation))


def _sum_of_slices(x: jax.Array, kernel: jax.Array, strides: Any, dilation: Any) -> jax.Array:
    counts = count_outputs(x.shape, kernel.shape, strides, dilation)
    parts = shifted(x, kernel.shape[:-2], counts, strides, dilation)
    return functools.reduce(jnp.add, map(jnp.multiply, parts, kernel.reshape(len(parts), -1)))


def _backward(strides: Any, dilation: Any, saved: Any, gradient: jax.Array) -> tuple[Any, Any]:
    """JAX would pad each tap's part apart. Here the gradient is padded once, and then sliced."""
    (x, kernel), gradient = saved, stored(gradient)
    taps, counts = kernel.shape[:-2], gradient.shape[1:-1]
    axes = zip(x.shape[1:-1], taps, counts, strides, dilation, strict=True)
    margins = [
        ((t - 1) * gap, n - 1 - (count - 1) * step, step - 1) for n, t, count, step, gap in axes
    ]
    spread = jax.lax.pad(gradient, np.zeros((), x.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
    flipped = jnp.flip(kernel, tuple(range(len(taps))))
    of_x = _sum_of_slices(stored(spread), flipped, (1,) * len(taps), dilation)

    def add_example(sums: list[jax.Array], example: Any) -> tuple[list[jax.Array], None]:
        # Summed by itself, each slice would be copied first. One example's sums stay in the cache.
        parts = shifted(example[0][None], taps, counts, strides, dilation)
        return [acc + part[0] * example[1] for acc, part in zip(sums, parts, strict=True)], None

    zeros = [jnp.zeros_like(gradient[0])] * math.prod(taps)
    sums, _ = jax.lax.scan(add_example, zeros, (x, gradient))
    of_kernel = jnp.stack(sums).sum(tuple(range(1, len(taps) + 1)))
    return of_x, of_kernel.reshape(kernel.shape)


_convolve: Any = jax.custom_vjp(_sum_of_slices, nondiff_argnums=(2, 3))
_convolve.defvjp(
    lambda x, kernel, *steps: (_sum_of_slices(x, kernel, *steps), (x, kernel)), _backward
)
