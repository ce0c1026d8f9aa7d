#!/usr/bin/env python3
"""Compares an accelerator's results with the CPU's, which the tests cannot: they use CPUs only.

Each case runs four rounds on `digits`, batched and one client at a time. An error is the distance
from the CPU's parameters, as a share of how far those have moved.
"""

import argparse
import sys

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import afl_sim as afl
from afl_sim.experiment import cli

ROUNDS, TOLERANCE = 4, 1e-4  # at the highest precision
CASES = {
    "logreg": {"model.name": "logreg", "algorithm.name": "area"},
    "mlp": {},
    "cnn": {"model.name": "cnn", "client.steps": "2", "client.learning_rate": "0.005"},
    "scaffold": {"algorithm.name": "scaffold", "schedule.mode": "sync"},
    "median": {"algorithm.name": "median"},
    "epochs": {"client.epochs": "2", "client.momentum": "0.5"},
    "host": {"execution.state_on_device": "False", "skip_nonfinite": "True"},
}


def simulation(case: str, execution: afl.Execution | None = None) -> afl.Simulation:
    settings = {"model.name": "mlp", "num_clients": "20", **CASES[case]}
    config = cli.apply(afl.Config(), list(settings.items()))
    sim = afl.build(config)
    if execution is None:
        return sim
    return afl.Simulation(sim.task, sim.data, sim.schedule, sim.algorithm, execution=execution)


def change(sim: afl.Simulation) -> np.ndarray:
    states = (start := sim.init()), sim.run(start, ROUNDS)[0]
    first, last = (np.asarray(ravel_pytree(state.params)[0], float) for state in states)
    return last - first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {list(CASES)}")
    cli.set_up_cache()
    worst = 0.0
    for case in parser.parse_args().cases:
        expected = change(simulation(case, afl.Execution(devices=jax.devices("cpu")[:1])))
        for precision in ("highest", "default"):
            jax.config.update("jax_default_matmul_precision", precision)
            for sim in (simulation(case), simulation(case, afl.Execution(parallel_clients=1))):
                found = change(sim)
                error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
                again = "the same" if np.array_equal(found, change(sim)) else "other"
                print(f"{case}, {precision}, {sim.engine}: {error:.1e}; again {again} bits")
                worst = np.maximum(worst, error * (precision == "highest"))
    if not worst <= TOLERANCE:
        sys.exit(f"An error of {worst:.1e} at the highest precision is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
