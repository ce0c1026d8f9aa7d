"""FLamby's Fed-Heart-Disease: logistic regression over four hospitals."""

import pathlib
from collections.abc import Iterator

import numpy as np
import pandas as pd
from flax import nnx
from sklearn.model_selection import train_test_split

import afl_sim as afl
from reproductions import Figure, as_pytorch, train

HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
FILES, ROUNDS, SEEDS = [f"processed.{hospital}.data" for hospital in HOSPITALS], 15, 5
SOURCE = "Get the four hospitals' files from archive.ics.uci.edu/dataset/45/heart+disease."
YOGI = {"name": "fedyogi", "server_learning_rate": 0.01, "b2": 0.999, "eps": 1e-8}
CASES = [({"name": "fedavg"}, 0.001, 0.685, 0.028), (YOGI, 0.003162, 0.731, 0.013)]
TOLERANCE = 0.025


def prepare(data: pathlib.Path, file: pathlib.Path) -> None:
    """With FLamby's cleaning and split, and each hospital standardised by its training rows."""
    parts: dict[str, list[np.ndarray]] = {}
    for client, hospital in enumerate(HOSPITALS):
        table = pd.read_csv(data / f"processed.{hospital}.data", header=None, na_values="?")
        rows = table.drop(columns=[10, 11, 12]).dropna().to_numpy()
        categories = rows[:, [2]] == [2, 3, 4], rows[:, [6]] == [1, 2]
        x, y = np.hstack([rows[:, [0, 1, 3, 4, 5, 7, 8, 9]], *categories]), 1 * (rows[:, -1] > 0)
        strata = y if np.bincount(y).min() > 2 else None
        fit, test = train_test_split(
            range(len(y)), train_size=0.66, test_size=1 - 0.66, random_state=43, stratify=strata
        )
        x = (x - x[fit].mean(axis=0)) / (x[fit].std(axis=0, ddof=1) + 1e-9)
        for split, own in (("train", fit), ("test", test)):
            for key, values in (
                ("x", x[own]),
                ("y", y[own]),
                ("client", np.full(len(own), client)),
            ):
                parts.setdefault(f"{key}_{split}", []).append(values)
    np.savez(file, **{key: np.concatenate(own) for key, own in parts.items()})


def regression(shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Linear(shape[0], 1, **as_pytorch(shape[0]), rngs=rngs)


def run(data: pathlib.Path, folder: pathlib.Path, rounds: int, seeds: int) -> Iterator[Figure]:
    prepare(data, file := folder / "heart.npz")
    for algorithm, rate, published, deviation in CASES:
        config, found = afl.Config(eval_per_client=True, plots=False), []
        config.data.path, config.data.standardize, config.model.module = file, False, regression
        config.client.steps, config.client.batch_size, config.client.learning_rate = 100, 4, rate
        config.schedule.mode, config.schedule.sample_size, config.stop.rounds = "sync", 4, rounds
        for name, value in algorithm.items():
            setattr(config.algorithm, name, value)
        for config.seed in range(seeds):
            rows = train(config, folder / f"{config.algorithm.name}-{config.seed}")
            found.append(rows.client_accuracy_mean.iloc[-1])
        accepted = published - TOLERANCE, published + TOLERANCE
        yield Figure(f"`{config.algorithm.name}`", found, f"{published} ± {deviation}", accepted)
