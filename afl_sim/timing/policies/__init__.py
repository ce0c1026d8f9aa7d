"""Published schedulers, written with the public `Server` alone.

A policy's keyword arguments are its settings: `functools.partial(oort, exploration=0.5)`.
"""

from afl_sim.timing.policies.compass import fedcompass
from afl_sim.timing.policies.restarts import ringmaster
from afl_sim.timing.policies.selection import oort, power_of_choice

__all__ = ["fedcompass", "oort", "power_of_choice", "ringmaster"]
