"""Asynchronous learning on digits: 20 clients of skewed labels and speeds, and no download.

    python -m afl_sim.main --config=configs/async.py

Reaches an accuracy above 0.90 in a few seconds.
"""

import afl_sim as afl


def get_config() -> afl.Config:
    config = afl.Config()  # whose mode is async, unless an algorithm has its own schedule
    config.stop.rounds = 300
    return config
