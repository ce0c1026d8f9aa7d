"""Figure 2 of Maranjyan et al. 2025: a noisy quadratic on 6,174 workers, ever slower.

The figures are those of github.com/nnvt/asynchronous-training, which could not reach the paper's.
"""

import functools
import math
import pathlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import afl_sim as afl
from reproductions import Figure

FILES, SOURCE, ROUNDS, SEEDS = [], "", 2000, 5  # of time
SIZE, WORKERS, NOISE = 1729, 6174, 0.01
OPTIMUM = -SIZE / (SIZE + 1) / 8
PUBLISHED = {
    "ringmaster": {200: 0.080, 500: 0.030, 1000: 0.020, 2000: 0.0165},
    "rennala": {200: 0.22, 500: 0.051, 1000: 0.026, 2000: 0.0183},
}
FACTOR = 1.15


def objective(x: jax.Array) -> jax.Array:
    """x.Ax / 2 - b.x, where A is tridiag(-1, 2, -1) / 4 and b is -e1 / 4."""
    return (jnp.diff(jnp.pad(x, 1)) ** 2).sum() / 8 + x[0] / 4


def loss(x: jax.Array, batch: dict, key: jax.Array) -> jax.Array:
    return jnp.full(len(batch["x"]), objective(x) + NOISE * jax.random.normal(key, x.shape) @ x)


def latency(rng: np.random.Generator, client: int, mean: float) -> float:
    return client + 1 + abs(rng.standard_normal()) * math.sqrt(client + 1)


def gaps(name: str, seed: int, time: int) -> dict[float, float]:
    task = afl.Task(
        lambda key: jnp.zeros(SIZE).at[0].set(math.sqrt(SIZE)),
        loss,
        lambda x, batch: {"loss": jnp.full(len(batch["x"]), objective(x) - OPTIMUM)},
    )
    data = afl.Data({"x": np.zeros(WORKERS)}, {"x": np.zeros(1)}, np.arange(WORKERS))
    clocks = afl.timing.Clocks(WORKERS, latency=latency, seed=seed)
    if name == "rennala":
        rate, schedule = 1.0, afl.timing.asynchronous(clocks, 6, max_staleness=0, reply="before")
    else:
        policy = functools.partial(afl.timing.policies.ringmaster, restart_staleness=6)
        rate, schedule = 0.2, afl.timing.custom(clocks, policy, 1)
    client = afl.Client(steps=1, batch_size=1, learning_rate=rate)
    algorithm = getattr(afl.algorithms, name)(client)
    sim = afl.Simulation(task, data, schedule, algorithm, seed=seed, eval_interval=100.0)
    return {row["time"]: row["test_loss"] for row in sim.run(sim.init(), time=time)[1]}


def run(data: pathlib.Path, folder: pathlib.Path, time: int, seeds: int) -> Iterator[Figure]:
    for name, figures in PUBLISHED.items():
        runs = [gaps(name, seed, time) for seed in range(seeds)]
        for moment, published in figures.items():
            found = [own.get(moment, math.nan) for own in runs]
            title, accepted = (
                f"`{name}`'s gap at {moment:,}",
                (published / FACTOR, published * FACTOR),
            )
            yield Figure(title, found, str(published), accepted, np.median)
