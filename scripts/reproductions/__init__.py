"""Published experiments, for scripts/reproduce.py. Their tolerances were fixed before they ran."""

import pathlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import afl_sim as afl

IDX_FILES = [f"{split}-{kind}*" for split in ("train", "t10k") for kind in ("images", "labels")]
FIRST_LABELS = {"MNIST": [5, 0, 4, 1, 9], "Fashion-MNIST": [9, 0, 0, 3, 0]}
MNIST = "Get MNIST's four IDX files from github.com/cvdfoundation/mnist."
FASHION_MNIST = (
    "Get Fashion-MNIST's four files from github.com/zalandoresearch/fashion-mnist, or from "
    "Debian's package dataset-fashion-mnist."
)


class Figure(NamedTuple):
    name: str
    values: list[float]  # for each seed
    published: str
    accepted: tuple[float, float]  # for their centre
    center: Callable[[list[float]], float] = np.mean


def as_pytorch(inputs: int) -> dict[str, Callable[..., jax.Array]]:
    """The arguments with which a Flax layer of that many inputs to a unit starts as PyTorch's."""

    def init(key: jax.Array, shape: tuple[int, ...], dtype: object) -> jax.Array:
        return jax.random.uniform(key, shape, minval=-1) / inputs**0.5

    return {"kernel_init": init, "bias_init": init}


def require(name: str, data: pathlib.Path) -> afl.data.Dataset:
    """MNIST and Fashion-MNIST have the same file names, so their labels tell them apart."""
    dataset = afl.data.read(data)
    if dataset.train["y"][:5].tolist() != FIRST_LABELS[name]:
        raise afl.InputError(f"This experiment needs {name}, but {data} holds other data.")
    return dataset


def train(config: afl.Config, folder: pathlib.Path) -> pd.DataFrame:
    """The metrics up to the config's stop, although an earlier call may have gone further."""
    rows = afl.run_experiment(config, folder).metrics
    column, limit = (
        ("time", config.stop.time) if config.stop.time else ("round", config.stop.rounds)
    )
    if (rows := rows[rows[column] <= limit]).empty:
        raise afl.InputError(f"{folder} holds a longer run without such early rows.")
    return rows
