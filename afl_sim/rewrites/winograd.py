"""A 3x3 convolution by Winograd's minimal filtering (Lavin and Gray, arXiv 1509.09308).

A tile of m x m outputs takes (m + 2)^2 products of channels, in place of 9 m^2. The sums around
them are matrix products too, since a CPU is fastest at those. Tiles of inputs overlap, so their
matrix has a band for each tile.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.rewrites.fences import stored

# Where the polynomials are evaluated, beside infinity. These keep the rounding error small.
_POINTS = {2: [0, 1, -1], 4: [0, 1, -1, 0.5, -2]}


def convolve(
    x: jax.Array, kernel: jax.Array, padding: Sequence[tuple[int, int]], tile: int
) -> jax.Array:
    """NHWC images with an HWIO kernel, at stride 1."""
    (count, height, width, channels), n = x.shape, tile + 2
    sides = list(zip((height, width), padding, strict=True))
    rows, columns = (_bands(side, margins, tile).astype(x.dtype) for side, margins in sides)
    taps, back = (np.kron(*[_values(size, tile)] * 2).astype(x.dtype) for size in (3, tile))
    y = rows @ x.transpose(1, 0, 2, 3).reshape(height, -1)
    y = y.reshape(n, -1, width, channels).transpose(0, 2, 1, 3).reshape(n, width, -1)
    y = jnp.broadcast_to(columns, (n, *columns.shape)) @ y
    y = y.reshape(n * n, -1, channels) @ (taps @ kernel.reshape(9, -1)).reshape(n * n, channels, -1)
    down, across = len(rows) // n, len(columns) // n
    y = (back.T @ y.reshape(n * n, -1)).reshape(tile, tile, across, down, count, -1)
    y = y.transpose(4, 3, 0, 2, 1, 5).reshape(count, down * tile, across * tile, -1)
    height, width = (side + sum(margins) - 2 for side, margins in sides)
    return stored(y[:, :height, :width])


def _values(coefficients: int, tile: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points."""
    finite = np.vander(np.array(_POINTS[tile], float), coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1:]])


def _bands(side: int, margins: tuple[int, int], tile: int) -> np.ndarray:
    """Along one axis, from the inputs to each point's tiles."""
    n, tiles = tile + 2, -(-(side + sum(margins) - 2) // tile)
    bands = np.zeros((n, tiles, tiles * tile + 2))
    for place in range(tiles):
        bands[:, place, place * tile : place * tile + n] = np.linalg.inv(_values(n, tile)).T
    return bands[..., margins[0] : margins[0] + side].reshape(-1, side)
