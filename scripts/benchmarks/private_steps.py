"""Steps of DP-SGD in a second on all cores: private_steps.py CONTENDER MODEL DATA [BATCH].

The contender is `ours`, `plain` for ours without privacy, or Opacus's mode `hooks` or `ghost`.
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import job

BATCH, SECONDS = 64, 6


def ours(model: str, folder: str, batch: int, is_private: bool) -> None:
    from ours import advance, config_for

    import afl_sim as afl

    config = config_for(model, folder, **{"data.standardize": "false"})
    config.client.batch_size, config.client.steps = batch, max(1, job.STEPS * BATCH // batch)
    config.num_clients = min(job.CLIENTS, 60_000 // (2 * batch))
    if is_private:
        config.privacy.unit, config.privacy.clip, config.privacy.noise_multiplier = "example", 1, 1
    sim, rounds = afl.build(config), 6 if model == "mlp" and batch == BATCH else 2
    state, began = advance(sim, sim.init(), 1), time.perf_counter()
    advance(sim, state, rounds)
    rate = rounds * job.BUFFER * config.client.steps / (time.perf_counter() - began)
    job.report(rate=rate, peak_mb=job.peak_mb())


def opacus_rate(model: str, mode: str) -> float:
    """Of one client on one core."""
    import opacus
    import torch
    from torch import nn

    torch.set_num_threads(1)
    layers = [nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    if model == "cnn":
        layers = []
        for a, b in ((1, 32), (32, 64), (64, 64)):
            layers += (
                nn.Conv2d(a, b, 3, 1, 1, bias=False),
                nn.GroupNorm(2, b),
                nn.ReLU(),
                nn.MaxPool2d(2),
            )
        layers += nn.Flatten(), nn.Linear(576, 64), nn.ReLU(), nn.Dropout(0.25)
    network = nn.Sequential(*layers, nn.Linear(64 if model == "cnn" else 200, 10))
    examples = torch.utils.data.TensorDataset(torch.rand(640, 1, 28, 28), torch.randint(10, (640,)))
    loss = nn.CrossEntropyLoss()
    network, optimizer, *other_loss, loader = opacus.PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), job.LEARNING_RATE),
        data_loader=torch.utils.data.DataLoader(examples, BATCH),
        criterion=loss,
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    loss, ends = next(iter(other_loss), loss), []
    while len(ends) < 2 or ends[-1] - ends[0] < SECONDS:  # the first epoch warms up
        for x, y in loader:
            optimizer.zero_grad()
            loss(network(x), y).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return len(loader) * (len(ends) - 1) / (ends[-1] - ends[0])


if __name__ == "__main__":
    contender, model, folder, *batch = sys.argv[1:]
    if contender in ("ours", "plain"):
        ours(model, folder, int(*batch or [BATCH]), contender == "ours")
    else:
        cores = len(os.sched_getaffinity(0))
        with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
            job.report(rate=sum(pool.map(opacus_rate, [model] * cores, [contender] * cores)))
