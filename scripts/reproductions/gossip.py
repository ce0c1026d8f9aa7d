"""Wu et al. 2023: softmax regression on MNIST among ten peers, each of which holds one digit.

The figures are those of github.com/Zhaoxian-Wu/IOS, for its two-castle graph without an attack.
"""

import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
from flax import nnx

import afl_sim as afl
from reproductions import IDX_FILES, MNIST, Figure, require, train

FILES, SOURCE, ROUNDS, SEEDS = IDX_FILES, MNIST, 50_000, 1
# With a tolerance for each. The median's is wider, as it stalls at a model that its start decides.
PUBLISHED = {None: (0.9173, 0.01), "median": (0.7760, 0.04), "geometric_median": (0.8929, 0.015)}
DEVIATION, EVALUATIONS = 6.0, 100


def two_castles() -> nx.Graph:
    graph = nx.complete_graph(12)
    graph.remove_edges_from((peer, peer + 6) for peer in range(6))
    graph.remove_nodes_from([7, 9])  # which attack in the paper's other runs
    return nx.convert_node_labels_to_integers(graph)


def prepare(data: pathlib.Path, file: pathlib.Path) -> None:
    dataset = afl.data.read(data)
    splits = {"train": dataset.train, "test": dataset.test}
    x = {f"x_{k}": np.float32(s["x"].reshape(-1, 784) / 127.5 - 1) for k, s in splits.items()}
    np.savez(
        file, **x, y_train=dataset.train["y"], y_test=dataset.test["y"], client=dataset.train["y"]
    )


def regression(shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Linear(shape[0], outputs, kernel_init=nnx.initializers.zeros, rngs=rngs)


def drawn_apart(params: Any, state: None, local: afl.LocalStep) -> Any:
    """Each peer starts from weights of its own."""

    def drawn() -> Any:
        return optax.tree.scale(DEVIATION, optax.tree.random_like(local.key, params))

    return jax.lax.cond(local.version == 0, drawn, lambda: params)


def rate(version: jax.Array) -> jax.Array:
    return 0.9 / jnp.sqrt(version + 1)


def config_for(file: pathlib.Path, mix: str | None, rounds: int, seed: int) -> afl.Config:
    config = afl.Config(seed=seed, eval_every=max(1, rounds // EVALUATIONS), plots=False)
    config.data.path, config.data.standardize, config.model.module = file, False, regression
    config.client.steps, config.client.batch_size, config.client.begin = 1, 32, drawn_apart
    config.client.learning_rate, config.client.weight_decay = rate, 0.01
    config.algorithm.name, config.topology.graph, config.topology.mix = "dsgd", two_castles(), mix
    config.stop.rounds = rounds
    return config


def run(data: pathlib.Path, folder: pathlib.Path, rounds: int, seeds: int) -> Iterator[Figure]:
    require("MNIST", data)
    prepare(data, file := folder / "digits.npz")
    for mix, (published, tolerance) in PUBLISHED.items():
        found = []
        for seed in range(seeds):
            rows = train(config_for(file, mix, rounds, seed), folder / f"{mix or 'mean'}-{seed}")
            found.append(rows.node_accuracy_mean.tail(10).mean())
        accepted = published - tolerance, published + tolerance
        yield Figure(
            f"`dsgd` with the {(mix or 'mean').replace('_', ' ')}", found, str(published), accepted
        )
