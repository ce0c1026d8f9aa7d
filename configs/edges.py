"""Four edge servers under a cloud, on digits: five clients each, and no download.

    python -m afl_sim.main --config=configs/edges.py

Each edge makes three sync rounds of FedAvg between two reports. Reaches an accuracy above 0.90 in a
few seconds.
"""

import afl_sim as afl


def get_config() -> afl.Config:
    config = afl.Config()
    config.algorithm.name, config.schedule.mode = "fedavg", "sync"
    config.schedule.buffer_size = 2  # of each edge's five clients
    config.topology.edges, config.topology.edge_rounds = 4, 3
    config.topology.edge_latency = 2.0
    config.stop.rounds = 30  # the cloud's
    return config
