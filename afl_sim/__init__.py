"""Exact, fast simulation of synchronous and asynchronous federated learning in JAX."""

__version__ = "0.2.0"

from afl_sim import aggregators, algorithms, data, models, testing, timing
from afl_sim.algorithms import Algorithm
from afl_sim.clients import Client, LocalStep
from afl_sim.data import Data
from afl_sim.errors import DivergenceError, InputError
from afl_sim.execution.hardware import Execution
from afl_sim.experiment import plots
from afl_sim.experiment.build import build
from afl_sim.experiment.config import Config
from afl_sim.experiment.config_files import load_config
from afl_sim.experiment.results import Run, load_run
from afl_sim.experiment.runner import run_experiment
from afl_sim.experiment.sweeps import run_sweep
from afl_sim.flax_models import flax_task
from afl_sim.simulation import Simulation
from afl_sim.state import State
from afl_sim.task import Task

__all__ = [
    "Algorithm",
    "Client",
    "Config",
    "Data",
    "DivergenceError",
    "Execution",
    "InputError",
    "LocalStep",
    "Run",
    "Simulation",
    "State",
    "Task",
    "aggregators",
    "algorithms",
    "build",
    "data",
    "flax_task",
    "load_config",
    "load_run",
    "models",
    "plots",
    "run_experiment",
    "run_sweep",
    "testing",
    "timing",
]
