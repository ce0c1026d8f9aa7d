"""Datasets, their partition among clients, and the batches of a job."""

from afl_sim.data.dataset import Dataset
from afl_sim.data.federated import Data
from afl_sim.data.files import read
from afl_sim.data.holdouts import hold_out
from afl_sim.data.partitions import dirichlet, dirichlet_equal, iid, shards, skewed
from afl_sim.data.preprocessing import crop_flip, standardize
from afl_sim.data.sources import load, quadratic, synthetic

__all__ = [
    "Data",
    "Dataset",
    "crop_flip",
    "dirichlet",
    "dirichlet_equal",
    "hold_out",
    "iid",
    "load",
    "quadratic",
    "read",
    "shards",
    "skewed",
    "standardize",
    "synthetic",
]
