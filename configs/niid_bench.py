"""NIID-Bench's FedAvg cell: Fashion-MNIST over 10 clients with Dirichlet 0.5 (Li et al. 2022).

    python -m afl_sim.main --config=configs/niid_bench.py

Flower's reproduction reports 0.884. docs/results.md has ours, and the run time.
"""

import jax
from flax import nnx

import afl_sim as afl


class LeNet(nnx.Module):
    def __init__(self, input_shape: tuple[int, ...], num_classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(input_shape[-1], 6, (5, 5), padding="VALID", rngs=rngs)
        self.second = nnx.Conv(6, 16, (5, 5), padding="VALID", rngs=rngs)
        self.wide = nnx.Linear(16 * 4 * 4, 120, rngs=rngs)
        self.narrow = nnx.Linear(120, 84, rngs=rngs)
        self.head = nnx.Linear(84, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.first(x)), (2, 2), strides=(2, 2))
        x = nnx.max_pool(nnx.relu(self.second(x)), (2, 2), strides=(2, 2))
        x = nnx.relu(self.wide(x.reshape(len(x), -1)))
        return self.head(nnx.relu(self.narrow(x)))


def get_config() -> afl.Config:
    config = afl.Config()
    config.data.name = "fashion_mnist"
    config.data.partition = "dirichlet"
    config.data.alpha = 0.5
    config.data.standardize = False  # pixels from 0 to 1
    config.num_clients = 10
    config.model.module = LeNet
    config.client.epochs = 10
    config.client.batch_size = 64
    config.client.learning_rate = 0.01
    config.client.momentum = 0.9
    config.client.weight_decay = 1e-5
    config.algorithm.name = "fedavg"
    config.schedule.mode = "sync"
    config.schedule.sample_size = 10
    config.stop.rounds = 50
    return config
