"""Opacus's example of DP-SGD on MNIST, as one client whose job is an epoch.

The figure is that of examples/mnist_README.md in github.com/meta-pytorch/opacus.
"""

import pathlib
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx

import afl_sim as afl
from reproductions import IDX_FILES, MNIST, Figure, as_pytorch, require, train

FILES, SOURCE, ROUNDS, SEEDS = IDX_FILES, MNIST, 15, 1
PUBLISHED, DEVIATION, TOLERANCE = 0.9463, 0.0034, 0.01  # about three deviations, for one seed
MEAN, SCALE = 0.1307, 0.3081  # the example's constants


class Network(nnx.Module):
    def __init__(self, shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 16, (8, 8), 2, padding=3, **as_pytorch(64), rngs=rngs)
        self.second = nnx.Conv(16, 32, (4, 4), 2, padding=0, **as_pytorch(256), rngs=rngs)
        self.hidden = nnx.Linear(512, 32, **as_pytorch(512), rngs=rngs)
        self.head = nnx.Linear(32, outputs, **as_pytorch(32), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for convolution in (self.first, self.second):
            x = nnx.max_pool(nnx.relu(convolution(x)), (2, 2), (1, 1))
        return self.head(nnx.relu(self.hidden(x.reshape(len(x), -1))))


def prepare(data: pathlib.Path, file: pathlib.Path) -> None:
    dataset, arrays = afl.data.read(data), {}
    for name, split in {"train": dataset.train, "test": dataset.test}.items():
        pixels = np.float32(split["x"].reshape(-1, 28, 28, 1)) / 255
        arrays |= {f"x_{name}": (pixels - MEAN) / SCALE, f"y_{name}": split["y"]}
    np.savez(file, **arrays)


def run(data: pathlib.Path, folder: pathlib.Path, rounds: int, seeds: int) -> Iterator[Figure]:
    require("MNIST", data)
    prepare(data, file := folder / "digits.npz")
    config, found = afl.Config(num_clients=1, plots=False), []
    config.data.path, config.data.standardize, config.model.module = file, False, Network
    config.algorithm.name, config.schedule.mode, config.stop.rounds = "fedavg", "sync", rounds
    config.client.epochs, config.client.batch_size, config.client.learning_rate = 1, 240, 0.25
    config.privacy.unit, config.privacy.clip, config.privacy.noise_multiplier = "example", 1.5, 1.3
    config.privacy.seed, config.data.partition = 0, "iid"  # repeatable, on public data
    for config.seed in range(seeds):
        found.append(train(config, folder / f"dp_sgd-{config.seed}").test_accuracy.iloc[-1])
    accepted = PUBLISHED - TOLERANCE, PUBLISHED + TOLERANCE
    yield Figure("DP-SGD's accuracy", found, f"{PUBLISHED} ± {DEVIATION}", accepted)
