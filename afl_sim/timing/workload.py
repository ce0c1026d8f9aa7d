"""What a schedule needs to know of the simulation that it is part of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from afl_sim.base import errors


class Messages(NamedTuple):
    size: int  # the numbers in one, which follow its arrival's loss in the record
    read: Callable[[np.ndarray], Any]  # from a row of those for each job to a pytree


class Workload(NamedTuple):
    sizes: np.ndarray  # each client's number of examples
    steps: np.ndarray  # in each client's job, unless a policy chooses
    batch_size: int
    transfer_times: np.ndarray | None = None  # that each client's job takes beside its training
    slowdown: np.ndarray | None = None  # a factor on the time of each client's training
    refusals: dict[str, str] | None = None  # why a policy may not make those calls
    setting_names: tuple[str, ...] | None = ()  # of each job's numbers; None to find them out
    messages: Messages | None = None


def known(workload: Workload | None, need: str) -> Workload:
    if workload is None:
        raise errors.InputError(
            f"{need} depends on the model, data or client, which this schedule does not know. "
            "Make a Simulation with it, and use sim.schedule."
        )
    return workload
