"""Which executor to use, how wide, and where the state lives."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from afl_sim import errors
from afl_sim.asm import Snapshot
from afl_sim.clients import Job, Result, Training
from afl_sim.execution.batched import Batched
from afl_sim.execution.executors import Executor, Serial, Threaded
from afl_sim.execution.kernels import Kernels
from afl_sim.records import Record, Tree, count_bytes

WIDTH = errors.whole(1, 4096)
_WIDEST = 128  # jobs on a device
_LIGHT_THREADS = 8  # more would only wait for the GIL
_WIDEST_ADD = 16
_SMALL_MODEL, _SMALL_MODEL_ON_CPU = 8e6, 128e3  # bytes, for which a call costs more than a sum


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


def host() -> Any:
    return jax.local_devices(backend="cpu")[0]


def agree(value: int) -> int:
    """The largest of all hosts' values. Every host must call this at the same point."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


class Hardware:
    """An `Execution` with every choice made, and its executors.

    Attributes:
        choice: that `Execution`.
        device: this process's first device, which evaluates and trains single jobs.
        home: where the state lives.
        add_width: the `Server`'s width, which on a CPU is the same for any number of threads.
    """

    def __init__(
        self,
        wish: Execution,
        training: Training,
        shapes: tuple[Snapshot, Tree, Tree],
        buffer_size: int,
    ) -> None:
        (WIDTH | errors.NONE).check(parallel_clients=wish.parallel_clients)
        snapshot, rule_state, memory = shapes
        read = memory if training.client.reads_memory else None
        example = Job._make([*snapshot, read, np.zeros(5, np.uint32)])
        devices = list(wish.devices or jax.devices())
        local = [device for device in devices if device.process_index == jax.process_index()]
        self.device, shared = local[0], len(local) < len(devices)
        kernels = Kernels(training, example, self.device.platform)
        batched = wish.batched
        if batched is None:
            batched = shared or (self.device.platform != "cpu" and wish.parallel_clients != 1)
        if shared and not batched:
            raise errors.ArgumentError("batched", "must not be false on several hosts.")
        if wish.state_on_device and not batched:
            raise errors.ArgumentError("state_on_device", "needs batched execution.")
        if batched:
            state_bytes = (training.data.num_clients + 1) * count_bytes((snapshot, memory))
            state_bytes += count_bytes(rule_state)
            self.choice = _fit(wish, devices, self.device, training, example, kernels, state_bytes)
        else:
            cores = count_cores()  # a spare thread keeps them busy between jobs
            threads = min(cores, _LIGHT_THREADS) if kernels.light else cores + (cores > 1)
            self.choice = Execution(wish.parallel_clients or threads, False, False, local[:1])
        self.home = self.device if self.choice.state_on_device else host()
        self.width = self.choice.parallel_clients or 1
        self._serial = Serial(training, kernels, self.device, self.home)
        self._batched = (
            Batched(training, example, self.width, buffer_size, devices, self.home)
            if batched
            else None
        )
        # Slow jobs are served one by one, so that a run can stop after any of them.
        quick = batched or self._serial.grouped
        self.add_width = _add_width(shapes, buffer_size, self.home) if quick else None

    def train(self, job: Job) -> Result:
        return self._serial.train([job])[0]

    def executor(self) -> contextlib.AbstractContextManager[Executor]:
        if self._batched or self.width == 1:
            return contextlib.nullcontext(self._batched or self._serial)
        return contextlib.closing(Threaded(self._serial, self.width))

    def __str__(self) -> str:
        kind, count = self.device.device_kind, len(self.choice.devices or ())
        if self._batched:
            place = "the device" if self.choice.state_on_device else "the host"
            return f"batches of up to {self.width} jobs on {count} x {kind}, state on {place}"
        return (
            f"{self.width} threads on {kind}" if self.width > 1 else f"one job at a time on {kind}"
        )


def count_cores() -> int:
    """Those that this process may use: a cluster job often has only some of a node's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _add_width(shapes: tuple[Snapshot, Tree, Tree], buffer_size: int, home: Any) -> int | None:
    """Equal parts of a round, if the state is small."""
    snapshot, rule_state, memory = map(count_bytes, shapes)
    small = _SMALL_MODEL_ON_CPU if home.platform == "cpu" else _SMALL_MODEL
    if max(snapshot, memory, rule_state / _WIDEST_ADD) > small:
        return None
    return math.ceil(buffer_size / math.ceil(buffer_size / _WIDEST_ADD))


def _fit(
    wish: Execution,
    devices: list[Any],
    device: Any,
    training: Training,
    example: Job,
    kernels: Kernels,
    state_bytes: int,
) -> Execution:
    on_device, each = False, 16
    if (free := _free_bytes(device)) is not None:
        free -= count_bytes((training.data.train, training.data.test))
        step = kernels.one_step.lower().compile().memory_analysis()
        # Beside one step's working memory, a job has its result and the look-ahead's.
        job_bytes = step.temp_size_in_bytes + 4 * step.argument_size_in_bytes
        job_bytes += 6 * len(devices) * count_bytes(example)
        on_device, each = fit_to_memory(free, job_bytes, state_bytes, wish.state_on_device)
    each = min(each, -(-training.data.num_clients // len(devices)))
    if wish.parallel_clients:
        each = -(-wish.parallel_clients // len(devices))
    elif any(other.process_index != device.process_index for other in devices):
        each = -agree(-each)
    if wish.state_on_device is not None:
        on_device = wish.state_on_device
    return Execution(each * len(devices), True, on_device, devices)


def _free_bytes(device: Any) -> int | None:
    stats = device.memory_stats()  # a CPU has none
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else None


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
    return on_device, min(_WIDEST, 2 ** (jobs.bit_length() - 1))
