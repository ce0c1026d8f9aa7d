"""Tan et al. 2022: FedProto, training alone and FedAvg, on MNIST with few digits for each client.

The setting is that of github.com/yuetan031/FedProto.
"""

from reproductions import IDX_FILES, MNIST

FILES, SOURCE, ROUNDS, SEEDS = IDX_FILES, MNIST, 100, 1
PUBLISHED, TOLERANCE = {"fedproto": 0.9713, "local": 0.9405, "fedavg": 0.9504}, 0.015
