"""Twenty peers on a ring, on digits: no server, and no download.

    python -m afl_sim.main --config=configs/gossip.py

The method is dsgd, or adpsgd with --config.schedule.mode=async. The peers' mean model reaches an
accuracy above 0.90 in a few seconds.
"""

import afl_sim as afl


def get_config() -> afl.Config:
    config = afl.Config()
    config.topology.graph, config.schedule.mode = "ring", "sync"
    config.stop.rounds = 50
    return config
