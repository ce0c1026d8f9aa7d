"""A convolution through the Fourier transform, for which a CPU needs a quarter of the work."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np


def convolve(x: jax.Array, kernel: jax.Array, padding: Sequence[tuple[int, int]]) -> jax.Array:
    """NHWC images with an HWIO kernel, at stride 1. Each margin is narrower than the kernel."""
    axes = map(_matrices, x.shape[1:3], kernel.shape[:2], padding)
    images, kernels, back = zip(*axes, strict=True)
    products = _transform(x.transpose(1, 2, 0, 3), *images) @ _transform(kernel, *kernels)
    return _transform(products, *back).transpose(2, 0, 1, 3)


def _matrices(side: int, taps: int, margins: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Real X, K and Y, with which Y @ ((X @ x) * (K @ k)) is the convolution along one axis.

    A complex product takes three real ones: (a + bi)(c + di) from ac, bd and (a + b)(c + d).
    """
    period = side + max(margins)  # the padding of both ends can be the same zeros
    frequency = np.arange(period // 2 + 1)
    paired = 2 * frequency % period != 0  # with its conjugate; the others are real

    def wave(places: np.ndarray) -> np.ndarray:
        return np.exp(2j * np.pi * np.outer(frequency, places) / period)

    def factors(z: np.ndarray) -> np.ndarray:
        return np.concatenate([z.real, z.imag[paired], (z.real + z.imag)[paired]])

    y = wave(np.arange(side + sum(margins) - taps + 1)) * (1 + paired[:, None]) / period
    back = np.concatenate([y.imag + y.real, (y.imag - y.real)[paired], -y.imag[paired]])
    return factors(wave(-np.arange(side))), factors(wave(np.arange(taps) - margins[0])), back.T


def _transform(x: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
    """Multiplies the first two axes. With `einsum`, XLA spends the gain on transposing."""
    y = rows.astype(x.dtype) @ x.reshape(len(x), -1)
    each = jnp.broadcast_to(columns.astype(x.dtype), (len(rows), *columns.shape))
    return (each @ y.reshape(len(rows), x.shape[1], -1)).reshape(len(rows), -1, *x.shape[2:])
