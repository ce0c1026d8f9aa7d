"""`Simulation`: a spec made of a task, data, a schedule and an algorithm, with its drivers."""

from afl_sim.simulation.facade import Simulation
from afl_sim.simulation.state import State

__all__ = ["Simulation", "State"]
