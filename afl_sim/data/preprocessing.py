"""What happens to a batch's features inside the jitted job."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.data import mapped
from afl_sim.data.dataset import Batch
from afl_sim.data.layouts import real_steps


def standardize(
    x: np.ndarray, *, channels: bool = False, padding: str | None = None, skip: Any = False
) -> Callable[[Batch], Batch]:
    """A `preprocess` that removes the mean and standard deviation that `x` has.

    They are taken for each column of a table or channel of an image, and over all pixels of
    images that have no channel axis. `channels` says that the last of three axes holds channels,
    as in sensor windows of the shape (n, time, channels). With `padding` as `start` or `end`, the
    zeros on that side of each sequence stay zeros, and do not count. `skip` is true for each
    column that stays as it is. Of an `x` that `read` has mapped, a sample is measured.
    """
    x = mapped.sample(x)
    width = 1 if (x.ndim == 3 and not channels) or (x.ndim == 2 and padding) else x.shape[-1]
    rows = (x[real_steps(x, padding)] if padding else x).reshape(-1, width)
    if rows.dtype == np.uint8:
        # Counting bytes is exact, and many times faster than converting them.
        counts = np.stack([_count_bytes(column) for column in rows.T]) / len(rows)
        mean = counts @ np.arange(256)
        variance = (counts * (np.arange(256) - mean[:, None]) ** 2).sum(axis=1)
    else:
        mean = rows.mean(axis=0, dtype=np.float64)
        pieces = np.array_split(rows, 1 + rows.size // 2**20)
        variance = sum(((piece - mean) ** 2).sum(axis=0) for piece in pieces) / len(rows)
    constant = np.sqrt(variance) <= 1e-9 * np.abs(mean)
    floats = jax.dtypes.canonicalize_dtype(float) if x.dtype == np.float64 else np.dtype("float32")
    shift = np.where(skip, 0, mean).astype(floats)
    scale = (1 / np.sqrt(np.where(constant | skip, 1, variance))).astype(floats)
    return functools.partial(_standardized, shift, scale, padding)


def _standardized(shift: np.ndarray, scale: np.ndarray, padding: str | None, batch: Batch) -> Batch:
    scaled = (batch["x"].astype(shift.dtype) - shift) * scale
    if padding:
        real = real_steps(batch["x"], padding)
        scaled = scaled * jnp.expand_dims(real, range(2, scaled.ndim))
    return {**batch, "x": scaled}


def as_json(preprocess: Any) -> Any:
    if not isinstance(preprocess, functools.partial):
        return "bytes" if preprocess is scale_bytes else None
    shift, scale, padding = preprocess.args
    figures = {"mean": shift.tolist(), "deviation": (1 / scale.astype(float)).tolist()}
    return figures | {"type": shift.dtype.name, "padding": padding}


def from_json(stored: Any) -> Callable[[Batch], Batch] | None:
    if not isinstance(stored, dict):
        return stored and scale_bytes
    figures = stored["mean"], 1 / np.array(stored["deviation"])
    shift, scale = (np.array(figure, stored["type"]) for figure in figures)
    return functools.partial(_standardized, shift, scale, stored["padding"])


def _count_bytes(column: np.ndarray) -> np.ndarray:
    pieces = np.array_split(column, 1 + len(column) // 2**17)
    return np.sum([np.bincount(piece, minlength=256) for piece in pieces], axis=0)


def scale_bytes(batch: Batch) -> Batch:
    """Maps uint8 features to [0, 1], and leaves others as they are."""
    return {**batch, "x": batch["x"] / 255} if batch["x"].dtype == jnp.uint8 else batch


def crop_flip(batch: Batch, key: jax.Array) -> Batch:
    """An `augment` that shifts each image by up to 4 pixels and mirrors half of them.

    Args:
        batch: has the images as `x`.
        key: draws the shifts and the mirroring.
    """

    def augment(image: jax.Array, shift: jax.Array, flip: jax.Array) -> jax.Array:
        channels = image.ndim - 2
        padded = jnp.pad(image, [(4, 4), (4, 4)] + [(0, 0)] * channels)
        crop = jax.lax.dynamic_slice(padded, [*shift] + [0] * channels, image.shape)
        return jnp.where(flip, crop[:, ::-1], crop)

    size, (shift_key, flip_key) = len(batch["x"]), jax.random.split(key)
    shifts = jax.random.randint(shift_key, (size, 2), 0, 9)
    flips = jax.random.bernoulli(flip_key, shape=(size,))
    return {**batch, "x": jax.vmap(augment)(batch["x"], shifts, flips)}
