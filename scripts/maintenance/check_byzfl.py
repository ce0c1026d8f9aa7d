#!/usr/bin/env python3
"""Compares our attacks and reductions with ByzFL's on random vectors. Needs `pip install byzfl`.

It prints each one's largest distance over the norm of ByzFL's result, and fails above 0.001.
"""

import sys

import byzfl
import jax.numpy as jnp
import numpy as np

import afl_sim as afl
from afl_sim.aggregators import reducers

N, F, WIDTH = 13, 3, 40


def sent(name: str, gradients: np.ndarray) -> np.ndarray:
    """As a gradient: what an attacker sends in a round with those honest gradients."""
    examples, count = {"g": np.vstack([gradients, gradients.mean(axis=0)])}, len(gradients) + 1
    sim = afl.Simulation(
        afl.Task(lambda key: jnp.zeros(WIDTH), lambda x, batch, key: batch["g"] @ x),
        afl.Data(examples, examples, np.arange(count)),
        afl.timing.synchronous(afl.timing.Clocks(count), count),
        afl.Algorithm(
            afl.Client(steps=1, learning_rate=1.0),
            afl.aggregators.buffered(lambda deltas, arrivals: deltas[arrivals.client.argmax()]),
        ),
        attack=afl.Attack(name, [count - 1]),
    )
    return -np.asarray(sim.run(sim.init(), 1)[0].params)


def pairs(rows: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    clipping = byzfl.CenteredClipping(L=1, tau=5.0)
    return {
        # Theirs flips the honest mean, which our attacker is given as its own gradient.
        "sign_flip": (sent("sign_flip", rows), byzfl.SignFlipping()(rows)),
        "ipm": (sent("ipm", rows), byzfl.InnerProductManipulation(2.0)(rows)),
        "alie": (sent("alie", rows), byzfl.ALittleIsEnough(1.5)(rows)),
        "mimic": (sent("mimic", rows), byzfl.Mimic(0)(rows)),
        "median": (reducers.median(rows), byzfl.Median()(rows)),
        "trimmed_mean": (reducers.trimmed_mean(rows, F), byzfl.TrMean(F)(rows)),
        # Theirs counts one neighbour more.
        "krum": (reducers.krum(rows, F - 1), byzfl.Krum(F)(rows)),
        "multi_krum": (reducers.multi_krum(rows, F), byzfl.MultiKrum(F)(rows)),
        "geometric_median": (
            reducers.geometric_median(rows),
            byzfl.GeometricMedian(1e-6, 200)(rows),
        ),
        "centered_clipping": (reducers.centered_clipping(rows, 0 * rows[0], 5.0), clipping(rows)),
        "nnm": (reducers.nnm(rows, F), byzfl.NNM(F)(rows)),
    }


def main() -> None:
    worst: dict[str, float] = {}
    for seed in range(5):
        rng = np.random.default_rng(seed)
        rows = np.float32(1 + rng.normal(size=(N, WIDTH)) * rng.uniform(0.2, 3, (N, 1)))
        for name, (ours, theirs) in pairs(rows).items():
            distance = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            worst[name] = max(worst.get(name, 0), distance)
    for name, distance in worst.items():
        print(f"{name}: {distance:.1e}")
    sys.exit(int(not all(distance < 1e-3 for distance in worst.values())))


if __name__ == "__main__":
    main()
