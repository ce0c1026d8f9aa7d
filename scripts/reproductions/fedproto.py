"""Tan et al. 2022: FedProto, training alone and FedAvg, on MNIST with few digits for each client.

The setting is that of github.com/yuetan031/FedProto.
"""

import pathlib
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

import afl_sim as afl
from reproductions import IDX_FILES, MNIST, Figure, as_pytorch, require, train

FILES, SOURCE, ROUNDS, SEEDS = IDX_FILES, MNIST, 100, 1
PUBLISHED, TOLERANCE = {"fedproto": 0.9713, "local": 0.9405, "fedavg": 0.9504}, 0.015
CLIENTS, EXAMPLES = 20, {"train": 100, "test": 40}  # of each digit that a client has


class CNN(nnx.Module):
    def __init__(self, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 10, (5, 5), padding="VALID", **as_pytorch(25), rngs=rngs)
        self.second = nnx.Conv(10, 20, (5, 5), padding="VALID", **as_pytorch(250), rngs=rngs)
        self.drop_channels = nnx.Dropout(0.5, broadcast_dims=(1, 2), rngs=rngs)
        self.dense = nnx.Linear(320, 50, **as_pytorch(320), rngs=rngs)
        self.drop_features = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(50, classes, **as_pytorch(50), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(afl.models.max_pool(self.first((x - 0.1307) / 0.3081)))
        x = nnx.relu(afl.models.max_pool(self.drop_channels(self.second(x))))
        features = checkpoint_name(nnx.relu(self.dense(x.reshape(len(x), -1))), "features")
        return self.head(self.drop_features(features))


def prepare(data: pathlib.Path, seed: int, file: pathlib.Path) -> None:
    """Each client has from two to five digits, and no image goes to two clients."""
    dataset, rng, arrays = afl.data.read(data), np.random.default_rng(seed), {}
    digits = [rng.choice(10, count, replace=False) for count in rng.integers(2, 6, CLIENTS)]
    for split, size in EXAMPLES.items():
        x, y = (getattr(dataset, split)[key] for key in "xy")
        piles = [rng.choice(np.flatnonzero(y == d), (CLIENTS, size), False) for d in range(10)]
        rows = np.concatenate([piles[d][client] for client, own in enumerate(digits) for d in own])
        clients = np.repeat(np.arange(CLIENTS), [size * len(own) for own in digits])
        arrays |= {f"x_{split}": x[rows], f"y_{split}": y[rows], f"client_{split}": clients}
    np.savez(file, **arrays)


def run(data: pathlib.Path, folder: pathlib.Path, rounds: int, seeds: int) -> Iterator[Figure]:
    require("MNIST", data)
    for name, published in PUBLISHED.items():
        config, found = afl.Config(eval_per_client=True, plots=False), []
        config.model.module, config.algorithm.name, config.stop.rounds = CNN, name, rounds
        config.client.epochs, config.client.batch_size, config.data.standardize = 1, 4, False
        config.client.learning_rate, config.client.momentum = 0.01, 0.5
        config.schedule.mode, config.schedule.buffer_size = "sync", "all"
        for config.seed in range(seeds):
            config.data.path = folder / f"digits-{config.seed}.npz"
            prepare(data, config.seed, config.data.path)
            rows = train(config, folder / f"{name}-{config.seed}")
            found.append(rows.client_accuracy_mean.iloc[-1])
        accepted = published - TOLERANCE, published + TOLERANCE
        yield Figure(f"`{name}`", found, str(published), accepted)
