"""Least squares on ten workers of unequal speed whose optima differ, for optimisation papers.

scripts/run --config=configs/quadratic.py --config.algorithm.name=ringleader

docs/algorithms.md has the sweep that tunes and compares the asynchronous SGD family on it.
"""

import afl_sim as afl


def get_config() -> afl.Config:
    config = afl.Config(num_clients=10, eval_train=True, eval_interval=40.0, eval_batch_size=1000)
    config.data.name, config.data.synthetic_features, config.data.seed = "quadratic", 20, 0
    config.schedule.mean_latencies = [1, 1, 2, 2, 4, 4, 8, 8, 16, 16]
    config.client.steps, config.client.learning_rate = 1, 0.003
    config.algorithm.name = "asgd"
    config.stop.rounds, config.stop.time = None, 600.0
    return config
