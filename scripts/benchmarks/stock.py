"""Models as users write them, with Flax's own layers: stock.py MODEL [plain]."""

import itertools
import sys
import time

import jax
import job
import numpy as np
from flax import nnx
from ours import advance

import afl_sim as afl
from afl_sim.experiment import cli


def pool(x: jax.Array) -> jax.Array:
    return nnx.max_pool(nnx.relu(x), (2, 2), strides=(2, 2))


def dense(widths: list[int], rngs: nnx.Rngs) -> list:
    layers: list = [lambda x: x.reshape(len(x), -1)]
    for a, b in itertools.pairwise(widths):
        layers += nnx.Linear(a, b, rngs=rngs), nnx.relu
    return layers[:-1]


def network(name: str, rngs: nnx.Rngs) -> nnx.Module:
    def convolutions(a: int, b: int, padding: str) -> list:
        first, second = (nnx.Conv(*c, (5, 5), padding=padding, rngs=rngs) for c in [(1, a), (a, b)])
        return [first, pool, second, pool]

    if name == "2nn":
        return nnx.Sequential(*dense([784, 200, 200, 10], rngs))
    if name == "lenet":
        return nnx.Sequential(*convolutions(6, 16, "VALID"), *dense([256, 120, 84, 10], rngs))
    if name == "cnn":
        return nnx.Sequential(*convolutions(32, 64, "SAME"), *dense([3136, 512, 10], rngs))
    cells = (nnx.OptimizedLSTMCell(inputs, 256, rngs=rngs) for inputs in (8, 256))
    embed, head = nnx.Embed(90, 8, rngs=rngs), nnx.Linear(256, 90, rngs=rngs)
    return nnx.Sequential(embed, *map(nnx.RNN, cells), head)


def main(name: str, way: str = "rewritten") -> None:
    cli.set_up_cache()
    batch_size, rounds = job.STOCK[name]
    x, y = job.stock_examples(name, 300 * 20)
    work = {"epochs": 1} if name == "2nn" else {"steps": 5}
    sim = afl.Simulation(
        afl.flax_task(lambda rngs: network(name, rngs)),
        afl.Data({"x": x, "y": y}, {"x": x[:10], "y": y[:10]}, np.arange(len(x)) % 20),
        afl.timing.asynchronous(afl.timing.Clocks(20), job.BUFFER),
        afl.algorithms.fedbuff(afl.Client(**work, batch_size=batch_size, learning_rate=0.01)),
        eval_every=10**9,
        execution=afl.Execution(rewrite=way == "rewritten"),
    )
    state, began = advance(sim, sim.init(), 1), time.perf_counter()
    advance(sim, state, rounds)
    steps = rounds * job.BUFFER * work.get("steps", 300 // batch_size)
    job.report(rate=steps / (time.perf_counter() - began))


if __name__ == "__main__":
    main(*sys.argv[1:])
