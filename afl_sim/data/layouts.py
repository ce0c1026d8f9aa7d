"""Which axis of an array holds its channels."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from afl_sim.base import errors
from afl_sim.data.dataset import Dataset, Notes

_UNEVEN = 20  # the ratio of two channels' magnitudes at which one scale cannot serve both


def channels_last(dataset: Dataset, axis: int, notes: Notes) -> Dataset:
    """Moves that axis of `x` to the end, where Flax expects it. Axis 0 counts the examples."""
    shape = dataset.train["x"].shape
    if not 0 < abs(axis) < len(shape):
        problem = f"must be an axis of x, which has the shape {shape}, other than 0."
        raise errors.ArgumentError("channel_axis", problem)
    train, test = ({**s, "x": np.moveaxis(s["x"], axis, -1)} for s in (dataset.train, dataset.test))
    if axis % len(shape) != len(shape) - 1:
        notes.add(f"The channels were moved last: an example has the shape {train['x'].shape[1:]}.")
    return dataclasses.replace(dataset, train=train, test=test)


def reshaped(dataset: Dataset, shape: Sequence[int]) -> Dataset:
    """With each example in that shape, as for images that a file holds as rows of pixels."""
    if math.prod(shape) != dataset.train["x"][0].size:
        problem = f"does not fit an example, which has the shape {dataset.train['x'].shape[1:]}."
        raise errors.ArgumentError("example_shape", problem)
    train, test = ({**s, "x": s["x"].reshape(-1, *shape)} for s in (dataset.train, dataset.test))
    return dataclasses.replace(dataset, train=train, test=test, feature_names=None)


def warn_of_hidden_channels(x: np.ndarray, standardized: bool, notes: Notes) -> None:
    if x.ndim >= 4 and x.shape[1] <= 4 < x.shape[-1]:
        notes.warn(
            f"x has the shape {x.shape}, which looks like channels first, but models and "
            "standardisation take the last axis for the channels. Set data.channel_axis=1."
        )
    if x.ndim != 3 or not standardized or x.dtype == np.uint8:
        return
    sample = x[:: 1 + x.size // 10**6].astype(float)
    if x.shape[1] == x.shape[2] and np.abs(sample).max() <= 255:
        return  # grey images, whose margins are often blank
    if (~sample[:, -1].any(axis=1)).mean() > 0.1:
        notes.warn(
            "Many examples end in zeros, which standardisation shifts. If the model knows padding "
            "by them, set data.standardize=False."
        )
    for axis in (2, 1):
        sizes = np.sqrt((sample**2).mean(axis=(0, 3 - axis)))
        if sizes.any() and sizes.max() > _UNEVEN * (least := sizes[sizes > 0].min()):
            notes.warn(
                f"x is standardised as a grey image, with one mean and deviation, but along its "
                f"axis {axis} the values range in size from {least:.3g} to {sizes.max():.3g}. If "
                f"those are channels, set data.channel_axis={axis}."
            )
            return
