"""How a client trains: its settings, and the one definition of a job."""

from afl_sim.clients.client import Client, LocalStep

__all__ = ["Client", "LocalStep"]
