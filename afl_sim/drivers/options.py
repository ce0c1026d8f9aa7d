"""How users ask for jobs to be trained, and how what they leave open is chosen."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from afl_sim.base import errors
from afl_sim.base.records import Record, count_bytes
from afl_sim.core.parts import Parts
from afl_sim.data import mapped
from afl_sim.drivers import fitting, machines, tuning
from afl_sim.drivers.host.kernels import Kernels
from afl_sim.drivers.sharing import KernelCache

PARALLEL_CLIENTS = errors.whole(1, 4096)
PRECISION = errors.one_of(["full", "fast"])


@dataclasses.dataclass(frozen=True)
class Execution(Record):
    """How jobs are trained. Each None chooses from the hardware.

    Attributes:
        parallel_clients: jobs in training at once. With 1, all else stays in host memory.
        batched: trains them in one `vmap`, not on threads. It changes results by rounding.
        state_on_device: keeps history, buffer and memories on the first device. Needs `batched`.
        devices: those that train. By default all, on all hosts.
        rewrite: replaces a model's operations with faster forms. It changes results by rounding.
        compiled: `run` takes many rounds in one compiled loop, which is faster for small jobs. It
            changes results by rounding.
        precision: of matrix products on an accelerator. `full` is the default, unless JAX was told
            another. `fast` keeps about three digits.
        cache: an `afl.KernelCache`, through which several simulations share compiled kernels.
    """

    parallel_clients: int | None = None
    batched: bool | None = None
    state_on_device: bool | None = None
    devices: Sequence[Any] | None = None
    rewrite: bool = True
    cache: KernelCache | None = None
    compiled: bool | None = None
    precision: str | None = None


def local_device(wish: Execution) -> Any:
    """This process's first device, which evaluates and trains single jobs."""
    return next(d for d in wish.devices or jax.devices() if d.process_index == jax.process_index())


def matmul_precision(wish: Execution) -> str | None:
    """In JAX's words, or None to leave it to JAX. A CPU has only the full one."""
    (PRECISION | errors.NONE).check(precision=wish.precision)
    if wish.precision:
        return "highest" if wish.precision == "full" else "default"
    is_open = jax.config.values["jax_default_matmul_precision"] is None
    return "highest" if is_open and local_device(wish).platform != "cpu" else None


def is_batched(wish: Execution) -> bool:
    if wish.batched is not None:
        return wish.batched
    accelerated = local_device(wish).platform != "cpu" and wish.parallel_clients != 1
    return accelerated or _has_several_hosts(wish)


def _has_several_hosts(wish: Execution) -> bool:
    return any(d.process_index != jax.process_index() for d in wish.devices or jax.devices())


def _is_mapped(parts: Parts) -> bool:
    data = parts.training.data
    return mapped.is_among((data.train, data.test, data.validation))


def choose(wish: Execution, parts: Parts, kernels: Kernels) -> Execution:
    """The wish with every choice made."""
    (PARALLEL_CLIENTS | errors.NONE).check(parallel_clients=wish.parallel_clients)
    devices, device = list(wish.devices or jax.devices()), local_device(wish)
    several_hosts, batched = _has_several_hosts(wish), is_batched(wish)
    if _is_mapped(parts):
        if wish.batched or wish.compiled or several_hosts:
            raise errors.ArgumentError(
                "compiled" if wish.compiled else "batched",
                "would put all examples on the device, but they are mapped from disk.",
            )
        batched = False
    if several_hosts and not batched:
        raise errors.ArgumentError("batched", "must not be false on several hosts.")
    if wish.state_on_device and not batched:
        raise errors.ArgumentError("state_on_device", "needs batched execution.")
    if wish.compiled and (batched or parts.schedule.traits.may_set_steps):
        raise errors.ArgumentError(
            "compiled",
            "cannot go with batched execution, or a policy that may ask or choose steps.",
        )
    if not batched:
        cores = machines.count_cores()
        threads = cores + (cores > 1)  # a spare thread keeps the cores busy between jobs
        if kernels.worth_grouping:
            threads = min(cores, tuning.MAX_THREADS_FOR_GROUPS)
        threads = wish.parallel_clients or threads
        return Execution(threads, False, False, [device], wish.rewrite, compiled=wish.compiled)
    on_device, each = _fit_to_device(wish, parts, kernels, len(devices))
    if several_hosts and machines.agree(not on_device):
        on_device = False
    if wish.parallel_clients:
        each = -(-wish.parallel_clients // len(devices))
    elif several_hosts:
        each = -machines.agree(-each)
    return Execution(each * len(devices), True, on_device, devices, wish.rewrite, compiled=False)


def is_worth_compiling(parts: Parts, kernels: Kernels) -> bool:
    """By shapes alone, or results would not repeat."""
    schedule, (snapshot, buffer, of_client) = parts.schedule, map(count_bytes, parts.shapes)
    if schedule.traits.may_set_steps or parts.step.is_sized(parts.shapes.buffer.aggregator):
        return False
    if _is_mapped(parts):
        return False
    if not kernels.is_small or kernels.operations > tuning.MAX_JOB_OPERATIONS_IN_A_SCAN:
        return False
    slots = min(schedule.num_clients, tuning.ARRIVALS_IN_A_SCAN)
    fits = slots * (snapshot + of_client) <= tuning.MAX_BYTES_IN_A_SCAN
    # After a divergence the loop goes on, which a callback would show.
    traced = parts.server_traces[1:]
    return (
        fits
        and buffer <= tuning.MAX_BUFFER_BYTES_IN_A_SCAN
        and not any(own.jaxpr.effects for own in traced)
    )


def _fit_to_device(
    wish: Execution, parts: Parts, kernels: Kernels, num_devices: int
) -> tuple[bool, int]:
    data = parts.training.data
    on_device, each = bool(wish.state_on_device), tuning.JOBS_ON_A_DEVICE_OF_UNKNOWN_SIZE
    if (free := machines.free_device_bytes(local_device(wish))) is not None:
        free -= count_bytes((data.train, data.test, data.validation, parts.training.task.frozen))
        job_bytes = fitting.count_job_bytes(parts, kernels, num_devices)
        state_bytes = fitting.count_state_bytes(parts, free)
        on_device, each = fitting.fit_to_memory(free, job_bytes, state_bytes, wish.state_on_device)
    return on_device, min(each, -(-data.num_clients // num_devices))
