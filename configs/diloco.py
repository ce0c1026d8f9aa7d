"""Trains a small transformer with DiLoCo on a table of texts, on four workers of unequal speed.

scripts/run --config=configs/diloco.py --config.data.path=speeches.csv

The table needs a column `text`. `--config.extra.method` may also be `async_diloco` or
`data_parallel`, each with as many local steps in all. docs/results.md compares the three.
"""

import optax

import afl_sim as afl

STEP_TIMES = [0.58, 0.75, 1.51, 3.33]
STEPS = 4000  # of all workers together


def get_config(method: str = "diloco", rate: float = 0.003) -> afl.Config:
    config = afl.Config(num_clients=4)
    config.data.path, config.data.text_column, config.data.partition = "speeches.csv", "text", "iid"
    config.data.sequence_length, config.data.test_fraction = 32, 0.05
    config.model.name, config.client.batch_size = "transformer", 16
    config.schedule.mean_latencies, config.schedule.latency = STEP_TIMES, "constant"
    config.schedule.latency_per_step = True
    if method == "data_parallel":  # one step of AdamW on the mean of all workers' gradients
        adamw = optax.adamw(rate, b2=0.95, weight_decay=0.1)
        config.algorithm.aggregator = afl.aggregators.mean(adamw, divisor="buffer")
        config.schedule.mode, config.schedule.buffer_size = "sync", "all"
        config.client.steps, config.client.learning_rate = 1, 1.0
        config.stop.rounds = STEPS // 4
    else:
        config.algorithm.name, config.client.learning_rate = method, rate
        # An async job has 50, 39, 20 or 9 steps, and all four workers take about as long for one.
        config.stop.rounds = STEPS // 200 if method == "diloco" else 136
    config.eval_every = config.stop.rounds // 10
    return config
