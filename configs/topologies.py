"""A star, a tree and a ring on the same clients and clocks, where the link to the cloud is slow.

    python -m afl_sim.sweep --config=configs/topologies.py --vary=extra.shape=star,tree,ring \\
        --vary=seed=0,1,2 --workdir=runs/topologies

A model has 2,600 bytes. It takes 10 to reach the cloud, and 0.1 to reach an edge or a neighbour.
A job takes about 1.
"""

import afl_sim as afl

SLOW, FAST = 260.0, 26_000.0


def get_config(shape: str = "star") -> afl.Config:
    config = afl.Config(eval_interval=10.0)
    config.data.alpha = 0.1  # most clients have only two or three digits
    config.schedule.mode, config.schedule.rate_sigma = "sync", 0.3
    config.schedule.upload = config.schedule.download = SLOW if shape == "star" else FAST
    config.stop.time = 600.0
    if shape == "ring":
        config.algorithm.name, config.topology.graph = "dsgd", "ring"
        return config
    config.algorithm.name, config.schedule.buffer_size = "fedavg", "all"
    if shape == "tree":
        config.topology.edges, config.topology.edge_rounds = 4, 5
        config.topology.edge_bandwidth = SLOW
    elif shape != "star":
        raise afl.InputError(f"extra.shape must be star, tree or ring, not {shape!r}.")
    return config
