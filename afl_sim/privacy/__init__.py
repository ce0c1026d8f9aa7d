"""Differential privacy for whole clients or for each example, accounted from what occurs."""

from afl_sim.privacy.bounds import gaussian_epsilon
from afl_sim.privacy.settings import Privacy

__all__ = ["Privacy", "gaussian_epsilon"]
