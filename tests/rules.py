"""The rules that `reference.py` has, with settings other than their defaults."""

import afl_sim as afl

ETA = {"server_learning_rate": 0.7}
ADAPTIVE = {"server_learning_rate": 0.1, "b1": 0.8, "eps": 0.01}
HINGE = {"staleness_weight": "hinge", "staleness_decay": 0.5, "staleness_threshold": 2}
RULES = {
    "plain": ETA,
    "area": {},
    "mifa": ETA,
    "fedavg": ETA,
    "fedavgm": ETA | {"momentum": 0.8},
    "fedadam": ADAPTIVE | {"b2": 0.9},
    "fedyogi": ADAPTIVE | {"b2": 0.9},
    "fedadagrad": ADAPTIVE,
    "fedprox": ETA | {"mu": 0.5},
    "scaffold": ETA,
    "fedbuff": ETA,
    "fedasync": HINGE | {"alpha": 0.5},
    "ca2fl": ETA,
    "fedvarp": ETA,
    "fadas": ADAPTIVE | {"b2": 0.5, "staleness_threshold": 2},
    "median": ETA,
    "trimmed_mean": ETA | {"trim": 0.2},
    "krum": ETA | {"byzantine": 1},
}
CLIENT = afl.Client(steps=3, batch_size=2, learning_rate=0.1)


def buffer_size(name):
    return 1 if name == "fedasync" else 6
