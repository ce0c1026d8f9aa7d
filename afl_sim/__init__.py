"""Exact, fast simulation of synchronous and asynchronous federated learning in JAX."""

__version__ = "0.5.0"

import sys

if sys.platform == "win32":
    raise ImportError("afl_sim needs POSIX signals and file locks. On Windows, use it in WSL.")

from afl_sim import aggregators, algorithms, core, data, models, privacy, testing, timing
from afl_sim.aggregators.attacks import Attack
from afl_sim.algorithms import Algorithm
from afl_sim.algorithms.compression import error_feedback
from afl_sim.algorithms.protocol import with_defaults
from afl_sim.base.errors import DivergenceError, InputError
from afl_sim.clients import Client, LocalStep
from afl_sim.data import Data
from afl_sim.drivers.options import Execution
from afl_sim.drivers.sharing import KernelCache
from afl_sim.experiment import plots
from afl_sim.experiment.running.runner import run_experiment
from afl_sim.experiment.settings.build import build
from afl_sim.experiment.settings.config import Config
from afl_sim.experiment.settings.config_files import load_config
from afl_sim.experiment.storage.results import Run, load_run
from afl_sim.experiment.sweeping.sweeps import run_sweep
from afl_sim.models.flax_tasks import flax_task
from afl_sim.models.layer_order import Layer
from afl_sim.models.passes import Pass
from afl_sim.models.task import Task
from afl_sim.privacy import Privacy
from afl_sim.simulation import Simulation, State
from afl_sim.simulation.plans import Plan, stack_plans
from afl_sim.topologies.settings import Topology

__all__ = [
    "Algorithm",
    "Attack",
    "Client",
    "Config",
    "Data",
    "DivergenceError",
    "Execution",
    "InputError",
    "KernelCache",
    "Layer",
    "LocalStep",
    "Pass",
    "Plan",
    "Privacy",
    "Run",
    "Simulation",
    "State",
    "Task",
    "Topology",
    "aggregators",
    "algorithms",
    "build",
    "core",
    "data",
    "error_feedback",
    "flax_task",
    "load_config",
    "load_run",
    "models",
    "plots",
    "privacy",
    "run_experiment",
    "run_sweep",
    "stack_plans",
    "testing",
    "timing",
    "with_defaults",
]
