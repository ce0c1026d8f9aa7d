"""A module whose drawn weights have the same bits on every machine. Never edit it."""

import torch

import afl_sim as afl


def get_config():
    config = afl.Config()
    config.model.module = torch.nn.Linear(2, 2, bias=False)
    config.model.module.weight.data = torch.randint(-8, 8, (2, 2)) / 8
    return config
