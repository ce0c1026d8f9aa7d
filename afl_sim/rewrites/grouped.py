"""A grouped convolution as a few ordinary ones, each with a block-diagonal kernel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.rewrites import limits


def count_merged(groups: int, channels: int) -> int:
    """The groups that go together, since products of very few channels are slow."""
    fitting = range(1, max(1, limits.MAX_CHANNELS_MERGED // channels) + 1)
    return max(count for count in fitting if groups % count == 0)


def convolve(
    form: Callable[..., jax.Array], merged: int, x: jax.Array, kernel: jax.Array
) -> jax.Array:
    """For channels last. `form` is an ordinary convolution of `merged` groups."""
    *taps, channels, outputs = kernel.shape
    count = x.shape[-1] // (merged * channels)
    blocks = kernel.reshape(*taps, 1, channels, count, merged, -1)
    is_diagonal = np.eye(merged, dtype=bool)[:, None, None, :, None]
    kernels = jnp.where(is_diagonal, blocks, 0).reshape(*taps, merged * channels, count, -1)
    y = jax.vmap(form, -2, -2)(x.reshape(*x.shape[:-1], count, -1), kernels)
    return y.reshape(*y.shape[:-2], outputs)
