"""The standard job, as every contender of scripts/benchmark.py runs and reports it."""

import gzip
import json
import pathlib
import resource
import time

import numpy as np

CLIENTS, STEPS, BATCH, LEARNING_RATE, BUFFER = 100, 10, 32, 0.05, 10
ROUNDS = {  # of warm-up, and timed
    "logreg": (30, 400),
    "mlp": (5, 60),
    "mcmahan_cnn": (1, 3),
    "cnn": (1, 5),
    "resnet18": (1, 1),
}
STOCK = {  # the batch, the rounds that are timed, and the side and channels of an image
    "2nn": (10, 40, 28, 1),
    "lenet": (64, 30, 28, 1),
    "mcmahan_cnn": (32, 4, 28, 1),
    "cnn": (32, 4, 32, 3),
    "resnet18": (32, 1, 32, 3),
    "resnet18_16": (32, 1, 16, 3),
    "mobilenet_v2": (32, 1, 32, 3),
    "lstm": (10, 2, 80, 0),
    "transformer": (16, 2, 64, 0),
    "torch_cnn": (32, 4, 32, 3),  # these two are the same PyTorch module on both sides
    "torch_minilm": (8, 1, 32, 0),
}


def load(folder: str) -> tuple[np.ndarray, np.ndarray]:
    """Standardised images and their labels, with a leading axis of IID clients."""

    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((pathlib.Path(folder) / name).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    x = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1).astype(np.float32)
    x -= x.mean()
    x /= x.std()
    y = read("train-labels-idx1-ubyte.gz", 8).astype(np.int64)
    return x.reshape(CLIENTS, -1, 28, 28, 1), y.reshape(CLIENTS, -1)


def stock_examples(model: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random images, or random texts."""
    rng, (_, _, side, channels) = np.random.default_rng(0), STOCK[model]
    if model == "torch_minilm":
        return rng.integers(30_000, size=(count, side)), rng.integers(2, size=count)
    if not channels:
        return rng.integers(90, size=(count, side)), rng.integers(90, size=(count, side))
    x = rng.standard_normal((count, side, side, channels), np.float32)
    return x, rng.integers(10, size=count)


class Meter:
    """Call `reached` at least after the first round, the warm-up and the last round."""

    def __init__(self, model: str) -> None:
        self.warm_up, timed = ROUNDS[model]
        self.total = self.warm_up + timed
        self._times: dict[int, float] = {}

    def reached(self, rounds: int) -> None:
        self._times[rounds] = time.time()

    def report(self, processes: int = 1) -> None:
        seconds = self._times[self.total] - self._times[self.warm_up]
        rate = (self.total - self.warm_up) * BUFFER / seconds
        report(rate=rate, first_round=self._times[1], peak_mb=processes * peak_mb())


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def report(**figures: float) -> None:
    print("RESULT", json.dumps(figures), flush=True)
