"""The configs of the runs in this folder. Never edit it."""

import jax
import jax.numpy as jnp
import optax

import afl_sim as afl


def torch_module():
    import torch
    from torch import nn

    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    with torch.no_grad():  # the same bits on every machine
        for weights in module.parameters():
            steps = torch.arange(weights.numel()).reshape(weights.shape)
            weights.copy_((steps * 5 % 7 - 3) / 8)
    return module


def by_size(deltas, arrivals):
    shares = arrivals.size / arrivals.size.sum()
    return jax.tree.map(lambda d: jnp.tensordot(shares, d, axes=1), deltas)


def spoiling(delta, arrival):
    return optax.tree.scale(jnp.where(arrival.client == 1, jnp.nan, 1), delta)


DIGITS = {"data.path": None, "num_clients": 12, "algorithm.name": "fedbuff"}
SECRET = DIGITS | {"privacy.clip": 0.2, "privacy.noise_multiplier": 2.0}
OF_ITS_NAME = {"schedule.buffer_size": None}
SKIPPING = {"skip_nonfinite": True, "algorithm.transform": spoiling}
SETTINGS = {
    "compiled": {"algorithm.name": "scaffold", "execution.compiled": True},
    "ringleader": OF_ITS_NAME | {"algorithm.name": "ringleader"},
    "ringmaster": OF_ITS_NAME | {"algorithm.name": "ringmaster"},
    "async_diloco": OF_ITS_NAME | {"algorithm.name": "async_diloco"},
    "attack": {"algorithm.name": "median", "attack.name": "alie"},
    "zeno": OF_ITS_NAME | {"algorithm.name": "zeno", "data.server_examples": 10},
    "eval_interval": {"algorithm.name": "fedbuff", "eval_interval": 0.05, "eval_train": True},
    "kept_optimizer": {"client.optimizer": "adam", "client.keep_optimizer_state": True},
    "local": {"algorithm.name": "local"},
    "secret": SECRET,
    "secret_own_rule": SECRET | {"algorithm.aggregator": afl.aggregators.mean(divisor="buffer")},
    "seeded": SECRET | {"privacy.seed": 3, "privacy.noise": "blt"},
    "open": DIGITS,
    "after_open": SECRET | {"privacy.seed": 3, "model.initial": "open"},
    "groups": {"data.path": "visits.csv", "model.metrics": ["auc"]},
    "one_class": {"data.path": "visits.csv", "data.group_column": False},
    "torch": {"algorithm.name": "fedavg"},
    "per_step": {"schedule.latency_per_step": True, "schedule.mode": "sync"},
    "devices": {"schedule.devices": "devices.csv"},
    "own_rule": {"algorithm.aggregator": afl.aggregators.buffered(by_size)},
    "skipped_mean": SKIPPING | {"algorithm.name": "fedbuff"},
    "skipped_median": SKIPPING | {"algorithm.name": "median"},
}
SWEEP = [
    "--config.data.path=data.csv",
    "--config.stop.rounds=None",
    "--vary=algorithm.name=fedbuff,asgd",
    "--vary=seed=0,1",
    "--workdir=sweep",
]


def make(name):
    config = afl.Config(plots=False)
    config.data.path, config.schedule.buffer_size, config.stop.rounds = "data.csv", 3, 8
    config.client.steps, config.client.batch_size = 3, 4
    for path, value in SETTINGS[name].items():
        section, _, field = path.rpartition(".")
        setattr(getattr(config, section) if section else config, field, value)
    if name == "torch":
        config.model.module = torch_module()
    return config


def with_default_rounds():
    """It ended at the default of 100 rounds, long before its time."""
    config = afl.Config(plots=False, eval_every=25)
    config.data.path, config.stop.time = "data.csv", 1e6
    return config
