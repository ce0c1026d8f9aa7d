"""The models of stock.py in a bare PyTorch SGD loop on each core: peer_torch.py MODEL."""

import itertools
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import job
import torch
from torch import nn

SECONDS = 4


class Characters(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(90, 8), nn.Linear(256, 90)
        self.lstm = nn.LSTM(8, 256, num_layers=2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embed(x))[0]).flatten(0, 1)


def network(name: str) -> nn.Module:
    if name == "lstm":
        return Characters()
    channels, padding, widths = {
        "2nn": ([], 0, [784, 200, 200, 10]),
        "lenet": ([1, 6, 16], 0, [256, 120, 84, 10]),
        "cnn": ([1, 32, 64], 2, [3136, 512, 10]),
    }[name]
    layers: list[nn.Module] = []
    for a, b in itertools.pairwise(channels):
        layers += nn.Conv2d(a, b, 5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)
    layers.append(nn.Flatten())
    for a, b in itertools.pairwise(widths):
        layers += nn.Linear(a, b), nn.ReLU()
    return nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)


def steps_in_a_second(name: str, together: object) -> float:
    torch.set_num_threads(1)
    model, size = network(name), job.STOCK[name][0]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x, y = (torch.from_numpy(array).split(size) for array in job.stock_examples(name, 20 * size))
    x = x if name == "lstm" else [images.permute(0, 3, 1, 2) for images in x]
    for step, (inputs, labels) in enumerate(itertools.cycle(zip(x, y, strict=True)), -5):
        if step == 0:
            together.wait()
            began = time.perf_counter()
        elif step > 0 and (seconds := time.perf_counter() - began) > SECONDS:
            break
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels.flatten()).backward()
        optimizer.step()
    return step / seconds


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(cores) as pool:
        barriers = [manager.Barrier(cores)] * cores
        job.report(rate=sum(pool.map(steps_in_a_second, sys.argv[1:] * cores, barriers)))
