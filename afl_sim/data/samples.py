"""A few of the data's own examples, with which a model is checked."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from afl_sim.data.dataset import Batch
from afl_sim.data.federated import Data

_NUMBERS_AT_ONCE = 2**22
_MAX_LABELS = 1000


def with_extremes(data: Data, count: int) -> Batch:
    """Preprocessed training examples, of which the first two have the least and the largest x.

    Of a large set, those are the extremes of an even sample.
    """
    x = data.train["x"]
    size = min(len(x), max(count, _NUMBERS_AT_ONCE // x[:1].size))
    batch = _preprocessed(data, data.train, np.linspace(0, len(x) - 1, size).astype(int))
    flat = batch["x"].reshape(size, -1)
    spread = np.linspace(0, size - 1, count).astype(int)
    rows = dict.fromkeys([flat.min(axis=1).argmin(), flat.max(axis=1).argmax(), *spread])
    return {name: array[np.resize(list(rows), count)] for name, array in batch.items()}


def labels(data: Data) -> np.ndarray:
    """At least eight. If they are classes, each is among them."""
    y = np.concatenate([data.train["y"], data.test["y"]])
    if y.ndim == 1 and y.dtype.kind != "f":
        return np.resize(distinct := np.unique(y), max(8, len(distinct)))[-_MAX_LABELS:]
    flat = y.reshape(len(y), -1)
    return y[[flat.min(axis=1).argmin(), flat.max(axis=1).argmax(), *np.arange(6) % len(y)]]


def all_batches(data: Data) -> Iterator[Batch]:
    """Every example, preprocessed."""
    for examples in filter(None, [data.train, data.test, data.validation, data.server]):
        count = len(examples["x"])
        pieces = 1 + count * examples["x"][:1].size // _NUMBERS_AT_ONCE
        for rows in np.array_split(np.arange(count), min(pieces, count)):
            yield _preprocessed(data, examples, rows)


def _preprocessed(data: Data, examples: Batch, rows: np.ndarray) -> Batch:
    batch = data.preprocess({name: jnp.asarray(array[rows]) for name, array in examples.items()})
    return {name: np.asarray(array) for name, array in batch.items()}
