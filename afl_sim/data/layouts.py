"""Which axis of an array holds its channels, and which of its steps are padding."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.data import mapped
from afl_sim.data.dataset import Dataset, Notes

_UNEVEN = 20  # the ratio of two channels' magnitudes at which one scale cannot serve both


def channels_last(dataset: Dataset, axis: int, notes: Notes) -> Dataset:
    """Moves that axis of `x` to the end, where Flax expects it. Axis 0 counts the examples."""
    shape = dataset.train["x"].shape
    if not 0 < abs(axis) < len(shape):
        problem = f"must be an axis of x, which has the shape {shape}, other than 0."
        raise errors.ArgumentError("channel_axis", problem)
    dataset = _with_x(dataset, lambda x: np.moveaxis(x, axis, -1))
    if axis % len(shape) != len(shape) - 1:
        notes.add(f"With channels last, an example has the shape {dataset.test['x'].shape[1:]}.")
    return dataset


def reshaped(dataset: Dataset, shape: Sequence[int]) -> Dataset:
    """With each example in that shape, as for images that a file holds as rows of pixels."""
    if math.prod(shape) != dataset.train["x"][0].size:
        problem = f"does not fit an example, which has the shape {dataset.train['x'].shape[1:]}."
        raise errors.ArgumentError("example_shape", problem)
    dataset = _with_x(dataset, lambda x: x.reshape(-1, *shape))
    return dataclasses.replace(dataset, feature_names=None)


def _with_x(dataset: Dataset, change: Callable[[np.ndarray], np.ndarray]) -> Dataset:
    parts = {name: getattr(dataset, name) for name in ("train", "test", "reference")}
    changed: dict[str, Any] = {
        name: p and {**p, "x": mapped.viewed(p["x"], change)} for name, p in parts.items()
    }
    return dataclasses.replace(dataset, **changed)


def looks_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 4 and shape[1] <= 4 < min(shape[2:])


def has_uneven_channels(x: np.ndarray) -> bool:
    """Whether the last of three axes holds channels that one scale cannot serve."""
    if x.ndim != 3 or x.dtype == np.uint8:
        return False
    sample = x[:: 1 + x.size // 10**6].astype(float)
    if x.shape[1] == x.shape[2] and np.abs(sample).max() <= 255:
        return False  # grey images, whose margins are often dark
    if _is_uneven(sample, 2):
        return True
    if x.shape[1] < x.shape[2] and _is_uneven(sample, 1):
        raise errors.InputError(
            f"x has the shape {x.shape}, and its values differ greatly in size along axis 1. Set "
            "data.channel_axis=1 if that holds channels, or 2 if the last axis does."
        )
    return False


def _is_uneven(x: np.ndarray, axis: int) -> bool:
    others, counts = (0, 3 - axis), np.count_nonzero(x, axis=(0, 3 - axis))
    sizes = np.sqrt((x**2).sum(axis=others)[counts > 0] / counts[counts > 0])  # without padding
    return bool(sizes.size) and bool(sizes.max() > _UNEVEN * sizes.min())


def find_padding(x: np.ndarray) -> str | None:
    """`start` or `end`, if sequences of several lengths are filled up with zeros on that side."""
    sample = x[:: 1 + x.size // 10**6]
    if x.dtype == np.uint8 or (x.ndim == 2 and _is_uneven(sample[:, None].astype(float), 2)):
        return None  # images, or the columns of a table
    zeros = np.count_nonzero(~sample.reshape(*sample.shape[:2], -1).any(axis=-1))
    lengths = {side: (~real_steps(sample, side)).sum(axis=1) for side in ("end", "start")}
    side, other = sorted(lengths, key=lambda name: -lengths[name].sum())
    total = lengths[side].sum()
    # Zeros that fall by chance are as common at one end as at the other, and within.
    is_clear = total > 5 * lengths[other].sum() and 2 * total > zeros
    return side if is_clear and np.ptp(lengths[side]) and lengths[side].max() > 1 else None


def real_steps(x: Any, side: str) -> Any:
    """For each step of each sequence, whether it is real. `x` is an array of NumPy or JAX."""
    filled = (x != 0).reshape(*x.shape[:2], -1).any(axis=-1)
    if side == "start":
        return filled.cumsum(axis=1) > 0
    return filled[:, ::-1].cumsum(axis=1)[:, ::-1] > 0
