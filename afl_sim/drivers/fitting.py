"""How many jobs fit on a device at once, and whether the state fits beside them."""

import contextlib
import math

from afl_sim.base import errors
from afl_sim.base.records import count_bytes
from afl_sim.core import traces
from afl_sim.core.parts import Parts
from afl_sim.drivers import tuning
from afl_sim.drivers.host.kernels import Kernels
from afl_sim.timing.events import UnansweredError

_STATE_SHARE, _JOBS_SHARE = 0.4, 0.75  # of the free memory
_ARRIVALS_FOR_EACH_CLIENT, _MAX_ARRIVALS = 50, 200_000  # that are played to count live versions


def count_job_bytes(parts: Parts, kernels: Kernels, num_devices: int) -> int:
    """One job's batches, activations and arguments, with its result and the look-ahead's."""
    training = parts.training
    step = kernels.step_memory()
    batch = count_bytes(training.batch_shapes())
    batches = kernels.steps_gathered * (2 * batch + 8 * training.batch_size)
    job = traces.example_job(parts.step, parts.shapes)
    waiting = 6 * num_devices * count_bytes(job._replace(frozen=None))
    arguments = max(0, step.argument_size_in_bytes - count_bytes(training.task.frozen))
    return int(step.temp_size_in_bytes + 4 * arguments + batches + waiting)


def count_state_bytes(parts: Parts, free: int) -> int:
    """The schedule is played only if a version for each client would be too much."""
    schedule, (version, buffer, client) = parts.schedule, map(count_bytes, parts.shapes)
    versions, rest = schedule.num_clients + 1, schedule.num_clients * client + buffer
    if versions * version + rest > _STATE_SHARE * free:
        arrivals = min(_ARRIVALS_FOR_EACH_CLIENT * schedule.num_clients, _MAX_ARRIVALS)
        with contextlib.suppress(UnansweredError):
            peak = schedule.statistics(math.ceil(arrivals / schedule.buffer_size)).peak_versions
            versions = min(versions, math.ceil(1.25 * peak))  # later peaks are a little higher
    return versions * version + rest


def fit_to_memory(
    free: int, job_bytes: int, state_bytes: int, state_on_device: bool | None
) -> tuple[bool, int]:
    """Whether the state goes on a device with `free` bytes, and how many jobs fit beside it."""
    on_device = state_bytes <= _STATE_SHARE * free if state_on_device is None else state_on_device
    jobs = int(_JOBS_SHARE * (free - state_bytes * on_device) / job_bytes)
    if jobs < 1:
        raise errors.InputError(
            f"Batched training needs {(job_bytes + state_bytes * on_device) / 1e9:.2f} GB beside "
            f"the data, but the device has {free / 1e9:.2f} GB left. With "
            "execution.parallel_clients=1, the data and the state stay on the host."
        )
    return on_device, min(tuning.MAX_JOBS_ON_A_DEVICE, 2 ** (jobs.bit_length() - 1))
