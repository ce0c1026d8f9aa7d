"""User-level differential privacy, accounted from the arrivals and weights that occur."""

from afl_sim.privacy.bounds import gaussian_epsilon
from afl_sim.privacy.settings import Privacy

__all__ = ["Privacy", "gaussian_epsilon"]
