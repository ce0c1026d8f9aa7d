"""What a schedule needs to know of the simulation that it is part of."""

from typing import NamedTuple

import numpy as np

from afl_sim.base import errors


class Workload(NamedTuple):
    sizes: np.ndarray  # each client's number of examples
    steps: np.ndarray  # in each client's job, unless a policy chooses
    batch_size: int
    transfer_times: np.ndarray | None = None  # that each client's job takes beside its training
    no_questions: str = ""  # why a policy may not ask for losses, with {} for the name of its call


def known(workload: Workload | None, need: str) -> Workload:
    if workload is None:
        raise errors.InputError(
            f"{need} depends on the model, data or client, which this schedule does not know. "
            "Make a Simulation with it, and use sim.schedule."
        )
    return workload
