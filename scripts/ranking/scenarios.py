"""What every method meets: the data, the model, the clients' clocks and links, and the attacks."""

import pathlib

import numpy as np
from flax import nnx
from reproductions import require
from scipy import stats

import afl_sim as afl

CLIENTS, ATTACKERS = 20, 4
TUNING_SEED, SEEDS = 0, [1, 2, 3, 4, 5]
HELD_OUT = 5_000  # training examples, which score the tuning runs
MODEL_BYTES = 30_760

_QUANTILES = (np.arange(CLIENTS) + 0.5) / CLIENTS
STEP_TIMES = stats.lognorm.ppf(_QUANTILES, 0.5)
# Dealt out by a stride of 7, so that a client's link says little about its processor.
UPLOAD_TIMES = 3 * stats.lognorm.ppf(_QUANTILES, 0.7)[(7 * np.arange(CLIENTS) + 11) % CLIENTS]


def network(shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs, width: float = 1.0) -> nnx.Module:
    """Two hidden layers of 32."""
    return afl.models.MLP(shape, outputs, rngs, width=0.159 * width)


COMMON = {
    "num_clients": CLIENTS,
    "model.module": network,
    "schedule.mean_latencies": STEP_TIMES.round(3).tolist(),
    "schedule.latency_per_step": True,
    "schedule.upload": (MODEL_BYTES / UPLOAD_TIMES).round().tolist(),
    "schedule.download": (3 * MODEL_BYTES / UPLOAD_TIMES).round().tolist(),
    "stop.time": 3200.0,
    "eval_batch_size": 10_000,
    "execution.parallel_clients": 1,  # each core has a process of its own
}
TO_THE_CLOUD = {"topology.edge_bandwidth": MODEL_BYTES / 2}

SHARED = {
    "Similar": {"data.partition": "iid"},
    "Skewed": {
        "data.partition": "dirichlet_equal",
        "data.alpha": 0.1,
        "schedule.latency_by_label": True,
    },
}
SCENARIOS = SHARED | {
    "Personal": SHARED["Skewed"] | {"eval_per_client": True},
    "Attacked": {"data.partition": "dirichlet_equal", "data.alpha": 1.0},
}

# The strengths among which the attacker chooses. A defence is tuned under `alie` at 1.5.
ATTACKS = {
    "label_flip": [None],
    "mimic": [None],
    "ipm": [0.1, 0.5, 2.0, 10.0, 100.0],
    "alie": [0.5, 1.5, 4.0, 10.0],
}


def attack(name: str, strength: float | None = None) -> dict[str, object]:
    settings = {"name": name, "strength": strength, "fraction": ATTACKERS / CLIENTS, "speed": 4.0}
    return {f"attack.{key}": value for key, value in settings.items()}


def prepare(source: pathlib.Path | None, folder: pathlib.Path) -> None:
    """Fashion-MNIST at half its resolution, which makes a run four times as cheap.

    The file for tuning has no test example, so no choice can depend on one.
    """
    dataset = require("Fashion-MNIST", source) if source else afl.data.load("fashion_mnist")
    x, x_test = (
        own["x"].reshape(-1, 14, 2, 14, 2, 1).mean(axis=(2, 4)).round().astype(np.uint8)
        for own in (dataset.train, dataset.test)
    )
    y, cut = dataset.train["y"], -HELD_OUT
    np.savez(folder / "final.npz", x_train=x, y_train=y, x_test=x_test, y_test=dataset.test["y"])
    np.savez(
        folder / "tuning.npz", x_train=x[:cut], y_train=y[:cut], x_test=x[cut:], y_test=y[cut:]
    )
