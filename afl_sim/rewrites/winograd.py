"""A 3x3 convolution by Winograd's minimal filtering (Lavin and Gray, arXiv 1509.09308).

A tile of m x m outputs takes (m + 2)^2 products of channels, in place of 9 m^2. The sums around
them are matrix products too, with a band for each tile, since a CPU is fastest at those.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

# Where the polynomials are evaluated, beside infinity. These keep the rounding error small.
_POINTS = {2: [0, 1, -1], 4: [0, 1, -1, 0.5, -2]}


def convolve(
    x: jax.Array, kernel: jax.Array, padding: Sequence[tuple[int, int]], tile: int
) -> jax.Array:
    """NHWC images with an HWIO kernel, at stride 1."""
    (count, height, width, channels), n = x.shape, tile + 2
    (rows, rows_back), (columns, columns_back) = (
        [own.astype(x.dtype) for own in _bands(side, margins, tile)]
        for side, margins in zip((height, width), padding, strict=True)
    )
    taps = np.kron(*[_values(3, tile)] * 2).astype(x.dtype)
    y = rows @ x.transpose(1, 0, 2, 3).reshape(height, -1)
    y = _each(columns, y.reshape(n, -1, width, channels).transpose(0, 2, 1, 3))
    y = y.reshape(n * n, -1, channels) @ (taps @ kernel.reshape(9, -1)).reshape(n * n, channels, -1)
    y = _each(columns_back, y.reshape(n, len(columns), -1, kernel.shape[-1]))
    y = rows_back @ y.transpose(0, 2, 1, 3).reshape(len(rows), -1)
    return y.reshape(len(y), count, len(columns_back), -1).transpose(1, 0, 2, 3)


def _each(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """Multiplies the second of four axes."""
    y = jnp.broadcast_to(matrix, (len(x), *matrix.shape)) @ x.reshape(*x.shape[:2], -1)
    return y.reshape(*y.shape[:2], *x.shape[2:])


def _values(coefficients: int, tile: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points."""
    finite = np.vander(np.array(_POINTS[tile], float), coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1:]])


def _bands(side: int, margins: tuple[int, int], tile: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis: from the inputs to each point's tiles, and from those to the outputs."""
    outputs, n = side + sum(margins) - 2, tile + 2
    tiles = -(-outputs // tile)
    there, back = np.zeros((n, tiles, tiles * tile + 2)), np.zeros((tiles * tile, n, tiles))
    for place, first in enumerate(range(0, outputs, tile)):
        there[:, place, first : first + n] = np.linalg.inv(_values(n, tile)).T
        back[first : first + tile, :, place] = _values(tile, tile).T
    there = there[..., margins[0] : margins[0] + side]
    return there.reshape(-1, side), back[:outputs].reshape(outputs, -1)
