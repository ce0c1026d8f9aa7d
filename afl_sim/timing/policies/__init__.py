"""Published schedulers, written with the public `Server` alone.

Each gets its `server` from the schedule, and its keyword arguments are its settings.

Examples:
    >>> import functools
    >>> from afl_sim.timing import Clocks, custom
    >>> schedule = custom(Clocks(10), functools.partial(ringmaster, restart_staleness=2), 1)
    >>> max(schedule.event(index).staleness for index in range(200))
    1
"""

from afl_sim.timing.policies.compass import fedcompass
from afl_sim.timing.policies.restarts import ringmaster
from afl_sim.timing.policies.selection import oort, power_of_choice

__all__ = ["fedcompass", "oort", "power_of_choice", "ringmaster"]

# These ask for no loss and choose no steps, so the compiled loop can take them.
ASKING_NOTHING = (ringmaster,)
