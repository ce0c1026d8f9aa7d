"""Server rules: the protocol, and the pieces that the named algorithms are made of."""

from afl_sim.aggregators import reducers, staleness, transforms
from afl_sim.aggregators.memory import cached_mean, control_variates, model_average
from afl_sim.aggregators.protocol import Aggregator, Arrival, Population, Update
from afl_sim.aggregators.robust import (
    buffered,
    centered_clipping,
    geometric_median,
    krum,
    median,
    multi_krum,
    trimmed_mean,
)
from afl_sim.aggregators.streaming import mean, mixing
from afl_sim.aggregators.transforms import transformed

__all__ = [
    "Aggregator",
    "Arrival",
    "Population",
    "Update",
    "buffered",
    "cached_mean",
    "centered_clipping",
    "control_variates",
    "geometric_median",
    "krum",
    "mean",
    "median",
    "mixing",
    "model_average",
    "multi_krum",
    "reducers",
    "staleness",
    "transformed",
    "transforms",
    "trimmed_mean",
]
