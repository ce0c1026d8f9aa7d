"""Four of twenty clients attack, at ten times their speed.

scripts/run --config=configs/attacks.py --config.algorithm.name=basgd
"""

import afl_sim as afl


def get_config() -> afl.Config:
    config = afl.Config(eval_interval=20.0)
    config.data.partition, config.data.seed, config.schedule.rate_sigma = "iid", 0, 0.0
    config.attack.name, config.attack.clients, config.attack.speed = "ipm", [0, 1, 2, 3], 10
    config.client.steps, config.algorithm.name = 1, "median"
    config.stop.rounds, config.stop.time = None, 100.0
    return config
