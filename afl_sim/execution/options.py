"""How users ask for jobs to be trained, and how what they leave open is chosen."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from afl_sim.base import errors
from afl_sim.base.records import Record, count_bytes
from afl_sim.core.parts import Parts
from afl_sim.execution import machines, tuning
from afl_sim.execution.kernels import Kernels

PARALLEL_CLIENTS = errors.whole(1, 4096)


@dataclasses.dataclass(frozen=True)
class Execution(Record):
    """How jobs are trained. Each None chooses from the hardware.

    Attributes:
        parallel_clients: jobs in training at once. With 1, all else stays in host memory.
        batched: trains them in one `vmap`, not on threads. It changes results by rounding.
        state_on_device: keeps history, buffer and memories on the first device. Needs `batched`.
        devices: those that train. By default all, on all hosts.
    """

    parallel_clients: int | None = None
    batched: bool | None = None
    state_on_device: bool | None = None
    devices: Sequence[Any] | None = None


def local_device(wish: Execution) -> Any:
    """This process's first device, which evaluates and trains single jobs."""
    return next(d for d in wish.devices or jax.devices() if d.process_index == jax.process_index())


def choose(wish: Execution, parts: Parts, kernels: Kernels) -> Execution:
    """The wish with every choice made."""
    (PARALLEL_CLIENTS | errors.NONE).check(parallel_clients=wish.parallel_clients)
    devices, device = list(wish.devices or jax.devices()), local_device(wish)
    several_hosts = any(other.process_index != device.process_index for other in devices)
    batched = wish.batched
    if batched is None:
        batched = several_hosts or (device.platform != "cpu" and wish.parallel_clients != 1)
    if several_hosts and not batched:
        raise errors.ArgumentError("batched", "must not be false on several hosts.")
    if wish.state_on_device and not batched:
        raise errors.ArgumentError("state_on_device", "needs batched execution.")
    if not batched:
        cores = machines.count_cores()
        threads = cores + (cores > 1)  # a spare thread keeps the cores busy between jobs
        if kernels.worth_grouping:
            threads = min(cores, tuning.MAX_THREADS_FOR_GROUPS)
        return Execution(wish.parallel_clients or threads, False, False, [device])
    on_device, each = _fit_to_device(wish, parts, kernels, len(devices))
    if wish.parallel_clients:
        each = -(-wish.parallel_clients // len(devices))
    elif several_hosts:
        each = -machines.agree(-each)
    return Execution(each * len(devices), True, on_device, devices)


def _fit_to_device(
    wish: Execution, parts: Parts, kernels: Kernels, num_devices: int
) -> tuple[bool, int]:
    data, shapes = parts.jobs.training.data, parts.shapes
    on_device, each = bool(wish.state_on_device), tuning.JOBS_ON_A_DEVICE_OF_UNKNOWN_SIZE
    if (free := machines.free_device_bytes(local_device(wish))) is not None:
        free -= count_bytes((data.train, data.test))
        step = kernels.traced_step.lower().compile().memory_analysis()
        # Beside one step's working memory, a job has its result and the look-ahead's.
        job_bytes = step.temp_size_in_bytes + 4 * step.argument_size_in_bytes
        job_bytes += 6 * num_devices * count_bytes(parts.jobs.example(shapes))
        state_bytes = (data.num_clients + 1) * count_bytes((shapes.snapshot, shapes.memory))
        state_bytes += count_bytes(shapes.aggregator)
        on_device, each = fit_to_memory(free, job_bytes, state_bytes, wish.state_on_device)
    return on_device, min(each, -(-data.num_clients // num_devices))


def fit_to_memory(
    free: int, job_bytes: int, state_bytes: int, state_on_device: bool | None
) -> tuple[bool, int]:
    """Whether the state goes on a device with `free` bytes, and how many jobs fit beside it."""
    on_device = state_bytes <= 0.4 * free if state_on_device is None else state_on_device
    jobs = int(0.75 * (free - state_bytes * on_device) / job_bytes)
    if jobs < 1:
        raise errors.InputError(
            f"Batched training needs {(job_bytes + state_bytes * on_device) / 1e9:.2f} GB beside "
            f"the data, but the device has {free / 1e9:.2f} GB left. With "
            "execution.parallel_clients=1, the data and the state stay on the host."
        )
    return on_device, min(tuning.MAX_JOBS_ON_A_DEVICE, 2 ** (jobs.bit_length() - 1))
