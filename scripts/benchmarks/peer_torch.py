"""The models of stock.py in a bare PyTorch SGD loop on each core: peer_torch.py MODEL."""

import functools
import itertools
import math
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


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(90, 128), nn.Linear(128, 90)
        block = nn.TransformerEncoderLayer(
            128, 4, 512, 0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embed(x), self.mask, is_causal=True)).flatten(0, 1)


class Sum(nn.Module):
    def __init__(self, layers: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x) + self.shortcut(x)


def normed(a: int, b: int, size: int, stride: int = 1, groups: int = 1, norms: int = 2) -> list:
    conv = nn.Conv2d(a, b, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.GroupNorm(math.gcd(norms, b), b)]


def cnn() -> list[nn.Module]:
    pairs = itertools.pairwise([3, 32, 64, 64])
    layers = [own for a, b in pairs for own in (*normed(a, b, 3), nn.ReLU(), nn.MaxPool2d(2))]
    return [
        *layers,
        nn.Flatten(),
        nn.Linear(1024, 64),
        nn.ReLU(),
        nn.Dropout(0.25),
        nn.Linear(64, 10),
    ]


def resnet18() -> list[nn.Module]:
    layers = [*normed(3, 64, 3), nn.ReLU()]
    for a, b in itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]):
        inner = [*normed(a, b, 3, b // a), nn.ReLU(), *normed(b, b, 3)]
        layers += Sum(inner, normed(a, b, 1, 2) if b > a else []), nn.ReLU()
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]


def mobilenet_v2() -> list[nn.Module]:
    unit = functools.partial(normed, norms=32)
    layers, widths = [*unit(3, 32, 3), nn.ReLU6()], [32, 16, *[24] * 2, *[32] * 3, *[64] * 4]
    for a, b in itertools.pairwise([*widths, *[96] * 3, *[160] * 3, 320]):
        wide, stride = a if b == 16 else 6 * a, 1 + (a != b and b in (24, 32, 64, 160))
        inner = [*unit(a, wide, 1), nn.ReLU6()] if wide > a else []
        inner += [*unit(wide, wide, 3, stride, wide), nn.ReLU6(), *unit(wide, b, 1)]
        layers += [Sum(inner, [])] if a == b else inner
    layers += [*unit(320, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return [*layers, nn.Dropout(0.2), nn.Linear(1280, 10)]


def torch_cnn() -> list[nn.Module]:
    return [
        nn.BatchNorm2d(own.num_channels) if isinstance(own, nn.GroupNorm) else own for own in cnn()
    ]


class MiniLM(nn.Module):
    def __init__(self) -> None:
        import peft
        import transformers

        super().__init__()
        load = transformers.AutoModelForSequenceClassification.from_pretrained
        model = load("sentence-transformers/all-MiniLM-L6-v2").train()
        self.model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids).logits


def network(name: str) -> nn.Module:
    if name == "torch_minilm":
        return MiniLM()
    if name == "transformer":
        return Decoder()
    if layers_of := globals().get(name.removesuffix("_16")):
        return nn.Sequential(*layers_of()).to(memory_format=torch.channels_last)
    if name == "lstm":
        return Characters()
    channels, padding, widths = {
        "2nn": ([], 0, [784, 200, 200, 10]),
        "lenet": ([1, 6, 16], 0, [256, 120, 84, 10]),
        "mcmahan_cnn": ([1, 32, 64], 2, [3136, 512, 10]),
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
    x = x if x[0].ndim == 2 else [images.permute(0, 3, 1, 2) for images in x]
    for step, (inputs, labels) in enumerate(itertools.cycle(zip(x, y, strict=True)), -3):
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
