"""McMahan et al. 2017, table 1: FedAvg's rounds to an accuracy of 0.97 on MNIST."""

import math
import pathlib
from collections.abc import Iterator

import afl_sim as afl
from reproductions import IDX_FILES, MNIST, Figure, require, train

FILES, SOURCE, ROUNDS, SEEDS = IDX_FILES, MNIST, 1500, 3
PUBLISHED, FACTOR = {"iid": 87, "shards": 664}, 1.5
RATES = [0.1, 0.215, 0.0464, 0.464]  # a factor of 10^(1/3) apart, the likeliest first


def config_for(data: pathlib.Path, partition: str, rate: float, seed: int) -> afl.Config:
    config = afl.Config(seed=seed, num_clients=100, plots=False)
    config.data.path, config.data.partition, config.data.standardize = data, partition, False
    config.model.name, config.algorithm.name, config.stop.accuracy = "mlp", "fedavg", 0.97
    config.client.epochs, config.client.batch_size, config.client.learning_rate = 1, 10, rate
    config.schedule.mode, config.schedule.sample_size = "sync", 10
    return config


def run(data: pathlib.Path, folder: pathlib.Path, rounds: int, seeds: int) -> Iterator[Figure]:
    require("MNIST", data)

    def needed(partition: str, rate: float, seed: int, limit: float) -> float:
        config = config_for(data, partition, rate, seed)
        config.stop.rounds = int(min(limit, rounds))
        try:
            last = train(config, folder / f"{partition}-{rate}-{seed}").iloc[-1]
        except afl.DivergenceError:
            return math.inf
        return last["round"] if last["test_accuracy"] >= 0.97 else math.inf

    for partition, published in PUBLISHED.items():
        least, best = math.inf, RATES[0]
        for rate in RATES:  # each is given up once it cannot be the best
            if (count := needed(partition, rate, 0, least)) < least:
                least, best = count, rate
        found = [least, *(needed(partition, best, seed, rounds) for seed in range(1, seeds))]
        accepted = published / FACTOR, published * FACTOR
        yield Figure(f"Rounds, {partition}, at the rate {best}", found, str(published), accepted)
