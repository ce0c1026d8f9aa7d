"""Figure 1 of arXiv 2605.13434: ten workers of unequal speed, each with one digit of MNIST.

The figures were read off that picture by github.com/nnvt/asynchronous-training.
"""

import pathlib
from collections.abc import Iterator

import numpy as np
from flax import nnx

import afl_sim as afl
from reproductions import IDX_FILES, MNIST, Figure, as_pytorch, require, train

FILES, SOURCE, ROUNDS, SEEDS = IDX_FILES, MNIST, 30_000, 1  # of time
CASES = {"rescaled": (0.1, 0.029), "malenia": (0.05, 0.120), "ringleader": (0.01, 0.096)}
FACTOR = 1.15


def prepare(data: pathlib.Path, file: pathlib.Path) -> None:
    """As many images of each digit as the rarest has. The test loss is then the training loss."""
    examples, rng = afl.data.read(data).train, np.random.default_rng(0)
    size = np.bincount(examples["y"]).min()
    rows = [rng.permutation(np.flatnonzero(examples["y"] == digit))[:size] for digit in range(10)]
    x, y = (examples[key][np.concatenate(rows)] for key in "xy")
    np.savez(file, x_train=x, y_train=y, x_test=x, y_test=y, client=y)


def network(shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
    first, last = (nnx.Linear(a, b, **as_pytorch(a), rngs=rngs) for a, b in [(784, 128), (128, 10)])
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), first, nnx.relu, last)


def run(data: pathlib.Path, folder: pathlib.Path, time: int, seeds: int) -> Iterator[Figure]:
    require("MNIST", data)
    prepare(data, file := folder / "digits.npz")
    for name, (rate, published) in CASES.items():
        config, found = afl.Config(eval_interval=1000.0, plots=False), []
        config.data.path = file
        config.model.module, config.algorithm.name = network, name
        config.client.batch_size, config.client.learning_rate = 64, rate
        config.schedule.mean_latencies = [1, 1, 2, 2, 4, 4, 8, 8, 16, 16]
        config.schedule.latency, config.stop.rounds, config.stop.time = "constant", None, time
        for config.seed in range(seeds):
            found.append(train(config, folder / f"{name}-{config.seed}").test_loss.iloc[-1])
        accepted = published / FACTOR, published * FACTOR
        yield Figure(f"The training loss of `{name}`", found, f"{published:.3f}", accepted)
