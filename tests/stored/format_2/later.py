"""The configs of the runs in this folder. Never edit it."""

import optax

import afl_sim as afl

NAMES = ["ditto", "feedback"]


def make(name):
    config = afl.Config(plots=False, eval_per_client=True, eval_totals=True)
    config.data.path, config.data.missing, config.data.validation_fraction = "data.csv", "mean", 0.2
    config.schedule.buffer_size, config.schedule.dropout, config.stop.rounds = 3, 0.2, 8
    config.client.steps, config.client.batch_size = 3, 4
    config.algorithm.name = "ditto" if name == "ditto" else "area"
    if name == "feedback":
        config.algorithm.transform = afl.aggregators.transforms.clip(0.01)
        config.algorithm.error_feedback = True
        config.report = lambda state: {"norm": optax.tree.norm(state.params)}
    return config
