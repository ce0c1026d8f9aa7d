"""Published schedulers, written with the public `Server` alone.

Each gets its `server` from the schedule, and its keyword arguments are its settings. The sync
ones do not replace a lost job. B does not limit a round of `malenia`, `ringleader` or `basgd`.

Examples:
    >>> import functools
    >>> from afl_sim.timing import Clocks, custom
    >>> schedule = custom(Clocks(10), functools.partial(ringmaster, restart_staleness=2), 1)
    >>> max(schedule.event(index).staleness for index in range(200))
    1
"""

from afl_sim.timing.policies.compass import fedcompass
from afl_sim.timing.policies.grace import async_diloco
from afl_sim.timing.policies.restarts import port, ringmaster
from afl_sim.timing.policies.selection import oort, power_of_choice
from afl_sim.timing.policies.tables import basgd, malenia, ringleader

__all__ = [
    "async_diloco",
    "basgd",
    "fedcompass",
    "malenia",
    "oort",
    "port",
    "power_of_choice",
    "ringleader",
    "ringmaster",
]
