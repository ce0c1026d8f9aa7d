"""Karimireddy et al. 2022: robust rules with and without bucketing, on MNIST sorted by label.

The figures are those of exp2 and exp3 in github.com/epfml/byzantine-robust-noniid-optimizer.
"""

import functools
import pathlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree

import afl_sim as afl
from reproductions import IDX_FILES, MNIST, Figure, as_pytorch, require, train

FILES, SOURCE, ROUNDS, SEEDS = IDX_FILES, MNIST, 600, 1
HONEST, ATTACKERS = 20, 5
CASES = {  # the published mean and deviation, and the tolerance
    ("mimic", "median", None): (0.643, 0.037, 0.06),
    ("mimic", "median", "bucketing"): (0.786, 0.032, 0.06),
    ("ipm", "geometric_median", None): (0.113, 0.009, 0.03),
    ("ipm", "geometric_median", "bucketing"): (0.962, 0.004, 0.02),
}


def prepare(data: pathlib.Path, file: pathlib.Path) -> None:
    """An attacker needs an example, although it never sends what it has trained."""
    dataset = afl.data.read(data)
    rows = np.argsort(dataset.train["y"], kind="stable")
    clients = np.r_[np.arange(len(rows)) * HONEST // len(rows), HONEST + np.arange(ATTACKERS)]
    x, y = (dataset.train[key][np.r_[rows, :ATTACKERS]] for key in "xy")
    test = {f"{key}_test": dataset.test[key] for key in "xy"}
    np.savez(file, x_train=x, y_train=y, client=clients, **test)


def network(shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
    convolution = functools.partial(nnx.Conv, kernel_size=(3, 3), padding="VALID", rngs=rngs)
    return nnx.Sequential(
        convolution(1, 32, **as_pytorch(9)),
        nnx.relu,
        convolution(32, 64, **as_pytorch(9 * 32)),
        lambda x: nnx.max_pool(x, (2, 2), (2, 2)),
        nnx.Dropout(0.25, broadcast_dims=(1, 2), rngs=rngs),
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(9216, 128, **as_pytorch(9216), rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.5, rngs=rngs),
        nnx.Linear(128, 10, **as_pytorch(128), rngs=rngs),
    )


def mimic(config: afl.Config) -> Callable[..., object]:
    """Their attackers follow the client whose first gradient reaches furthest along a random
    direction, after that has been multiplied by the covariance of the honest gradients."""
    sim, rng = afl.build(config), np.random.default_rng(config.seed)
    state, key, rows = sim.init(), jax.random.key(config.seed), []
    gradient = jax.grad(lambda x, batch: sim.task.loss(x, state.stats, batch, key)[0].mean())
    for client in range(HONEST):
        own = rng.choice(np.flatnonzero(sim.data.clients == client), 32)
        batch = sim.data.preprocess({name: array[own] for name, array in sim.data.train.items()})
        rows.append(ravel_pytree(gradient(state.params, batch))[0])
    offsets = np.array(rows) - np.mean(rows, axis=0)
    target = int((offsets @ (offsets @ rng.standard_normal(len(rows[0])) @ offsets)).argmax())
    return lambda honest, key: jax.tree.map(lambda rows: rows[min(target, len(rows) - 1)], honest)


def accuracy(folder: pathlib.Path, case: tuple, rounds: int, seed: int) -> float:
    """Under `mimic`, they report the mean of the last five evaluations."""
    config, (attack, rule, premix) = afl.Config(seed=seed, plots=False), case
    config.eval_every = 30
    config.data.path, config.model.module = folder / "sorted.npz", network
    config.schedule.mode, config.schedule.buffer_size, config.stop.rounds = "sync", "all", rounds
    config.client.steps, config.client.batch_size, config.client.learning_rate = 1, 32, 0.01
    config.algorithm.name, config.algorithm.premix = rule, premix
    if attack == "ipm":
        config.client.momentum, config.client.keep_optimizer_state = 0.9, True
        config.attack.name, config.attack.strength = "ipm", 0.1
    else:
        config.attack.name = mimic(config)
    config.attack.clients = list(range(HONEST, HONEST + ATTACKERS))
    rows = train(config, folder / f"{attack}-{premix}-{seed}")
    return rows.test_accuracy[-5 if attack == "mimic" else -1 :].mean()


def run(data: pathlib.Path, folder: pathlib.Path, rounds: int, seeds: int) -> Iterator[Figure]:
    require("MNIST", data)
    prepare(data, folder / "sorted.npz")
    for case, (published, deviation, tolerance) in CASES.items():
        found = [accuracy(folder, case, rounds, seed) for seed in range(seeds)]
        title = f"`{case[1]}` under `{case[0]}`{', with bucketing' * bool(case[2])}"
        accepted = published - tolerance, published + tolerance
        yield Figure(title, found, f"{published} ± {deviation}", accepted)
