"""Dinh et al. 2020: pFedMe's personal models, as logistic regressions on MNIST over 20 clients.

The figures are those of github.com/CharlieDinh/pFedMe.
"""

import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import afl_sim as afl
from reproductions import IDX_FILES, MNIST, Figure, as_pytorch, require, train

FILES, SOURCE, ROUNDS, SEEDS = IDX_FILES, MNIST, 800, 1
PUBLISHED, TOLERANCE = {10: 0.9017, 100: 0.9328, 400: 0.9416, 800: 0.9454}, 0.015
CLIENTS, AVERAGED, DECAY = 20, 5, 0.001


def deal(y: np.ndarray, seed: int) -> np.ndarray:
    """Client u has the digits u and u + 1, mod 10. Of a digit's four clients, three in turn take
    between a fifth and a half of what is left, and the last takes the rest."""
    rng, clients = np.random.default_rng(seed), np.empty(len(y), int)
    for digit in range(10):
        left = rng.permutation(np.flatnonzero(y == digit))
        *first, last = rng.permutation([u for u in range(CLIENTS) if (digit - u) % 10 < 2])
        for client in first:
            taken, left = np.split(left, [int(len(left) * rng.uniform(0.2, 0.5))])
            clients[taken] = client
        clients[left] = last
    return clients


def prepare(data: pathlib.Path, seed: int, file: pathlib.Path) -> None:
    """All 70,000 images are dealt out, and each client tests on a quarter of its own."""
    dataset = afl.data.read(data)
    x, y = (np.concatenate([dataset.train[key], dataset.test[key]]) for key in "xy")
    x = x.reshape(len(x), -1)
    x = ((x - x.mean(axis=0)) / (x.std(axis=0) + 0.001)).astype(np.float32)
    test = afl.data.hold_out(clients := deal(y, seed), 0.25, seed=seed)
    arrays = {"x": x, "y": y, "client": clients}
    splits = {"train": ~test, "test": test}
    np.savez(file, **{f"{k}_{s}": a[own] for k, a in arrays.items() for s, own in splits.items()})


def regression(shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Linear(shape[0], outputs, **as_pytorch(shape[0]), rngs=rngs)


def decayed(params: Any, state: None, local: afl.LocalStep) -> jax.Array:
    """Their decay is in the inner steps, which `client.weight_decay` does not reach."""
    return local.batch.loss + DECAY / 2 * optax.tree.norm(params, squared=True)


def mean_of_some(deltas: Any, arrivals: afl.aggregators.Arrival) -> Any:
    """All clients train, but only a few, drawn at random, are averaged by their sizes."""
    drawn = jax.random.permutation(jax.random.fold_in(arrivals.key[0], 1), CLIENTS) < AVERAGED
    weights = drawn * arrivals.size
    return jax.tree.map(lambda rows: jnp.tensordot(weights / weights.sum(), rows, 1), deltas)


def config_for(file: pathlib.Path, rounds: int, seed: int) -> afl.Config:
    config = afl.Config(seed=seed, eval_every=10, eval_per_client=True, plots=False)
    config.data.path, config.data.standardize, config.model.module = file, False, regression
    config.client.steps, config.client.batch_size, config.client.learning_rate = 20, 20, 0.005
    config.algorithm.name, config.algorithm.mu, config.client.loss = "pfedme", 15.0, decayed
    config.algorithm.inner_steps, config.algorithm.inner_rate = 5, 0.1
    config.algorithm.aggregator = afl.aggregators.buffered(mean_of_some)
    config.schedule.mode, config.schedule.buffer_size, config.stop.rounds = "sync", "all", rounds
    return config


def run(data: pathlib.Path, folder: pathlib.Path, rounds: int, seeds: int) -> Iterator[Figure]:
    require("MNIST", data)
    curves = []
    for seed in range(seeds):
        prepare(data, seed, file := folder / f"digits-{seed}.npz")
        rows = train(config_for(file, rounds, seed), folder / f"pfedme-{seed}")
        curves.append(rows.set_index("round").client_accuracy_weighted)
    for after, published in PUBLISHED.items():
        found = [curve.get(after, np.nan) for curve in curves]
        accepted = published - TOLERANCE, published + TOLERANCE
        yield Figure(f"`pfedme` after {after} rounds", found, str(published), accepted)
