"""Who arrives when, and from which version. NumPy only: no weights are involved."""

from afl_sim.timing import availability, latency, policies
from afl_sim.timing.clocks import Clocks
from afl_sim.timing.delays import delayed
from afl_sim.timing.events import Event
from afl_sim.timing.jobs import Job
from afl_sim.timing.networks import Arrive, Start, network
from afl_sim.timing.protocols import asynchronous, custom, synchronous
from afl_sim.timing.schedule import Schedule, Statistics
from afl_sim.timing.server import Server
from afl_sim.timing.traces import export, replay

__all__ = [
    "Arrive",
    "Clocks",
    "Event",
    "Job",
    "Schedule",
    "Server",
    "Start",
    "Statistics",
    "asynchronous",
    "availability",
    "custom",
    "delayed",
    "export",
    "latency",
    "network",
    "policies",
    "replay",
    "synchronous",
]
