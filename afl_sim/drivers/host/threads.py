"""The executor that trains each job on its own, and so gives the same bits as `step`."""

import concurrent.futures
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from afl_sim import core
from afl_sim.core import Job, Result
from afl_sim.drivers import tuning
from afl_sim.drivers.host.executor import Pending, finished, pending
from afl_sim.drivers.host.grouped import GroupedJobs
from afl_sim.drivers.host.kernels import Batch, Kernels
from afl_sim.drivers.sharing import Jit

_STEPS = core.Ids._fields.index("steps")


class Placement(NamedTuple):
    """Both are None if the spec shards its arrays, which then stay where they are."""

    device: Any  # trains single jobs, and evaluates
    home: Any  # holds the versions and the nodes


class Trainer:
    """Trains one link's jobs in the calling thread. Only a job's own arrays go to the device.

    Attributes:
        capacity: the most jobs that one call of `train` takes.
    """

    def __init__(self, kernels: Kernels | None, placement: Placement, jit: Jit) -> None:
        self._kernels, self._placement = kernels, placement
        self._is_away = placement.device != placement.home
        is_at_home = bool(placement.home) and not self._is_away
        self.groups = bool(kernels and kernels.worth_grouping and is_at_home)
        self._grouped = GroupedJobs(kernels, jit) if kernels and self.groups else None
        self.capacity = self._grouped.capacity if self._grouped else 1

    def train(self, jobs: list[Job], abandoned: Callable[[], bool] = bool) -> list[Any]:
        """A job without steps gets None. The kernel that delivers it makes its message too."""
        if not self._kernels:
            return [None] * len(jobs)
        if not self._grouped:
            return [self._train_one(job, abandoned) for job in jobs]
        usual = [job for job in jobs if not job.packed_ids[_STEPS]]
        results = iter(self._grouped.train(usual) if usual else ())
        alone = functools.partial(self._train_one, abandoned=abandoned)
        return [alone(job) if job.packed_ids[_STEPS] else next(results) for job in jobs]

    def _train_one(self, job: Job, abandoned: Callable[[], bool]) -> Result:
        moved = jax.device_put(job, self._placement.device) if self._is_away else job
        kernels: Any = self._kernels

        def gather(indices: np.ndarray) -> Batch:
            if abandoned():
                raise concurrent.futures.CancelledError
            return {key: x.take(indices, axis=0) for key, x in kernels.sampler.examples.items()}

        (indices,), (counts,) = kernels.sampler.draw(job.packed_ids[None])
        result = kernels.train(moved, indices, counts, gather)
        result = jax.device_put(result, self._placement.home) if self._is_away else result
        jax.block_until_ready(jax.tree.leaves(result)[:1])
        return result


class Threads:
    """A trainer on each. XLA spreads one small job over cores badly, and releases the GIL."""

    def __init__(self, trainer: Trainer, threads: int) -> None:
        self._trainer, self._closed = trainer, False
        self._pool, self._x64 = None, _is_x64()
        self.look_ahead, self.read_lag = 1, 0
        if threads > 1:
            self._pool = concurrent.futures.ThreadPoolExecutor(threads, "afl_sim")
            self.look_ahead = tuning.LOOK_AHEAD * threads * trainer.capacity
            self.read_lag = self.look_ahead // 2

    def launch(self, ready: dict[int, Job], needed: list[int]) -> dict[int, Pending]:
        indices, capacity = sorted(ready), self._trainer.capacity
        launched: dict[int, Pending] = {}
        while len(indices) >= capacity or (indices and needed):
            group, indices = indices[:capacity], indices[capacity:]
            jobs = [ready[index] for index in group]
            launched |= pending(group, self._start(self._trainer.train, jobs, lambda: self._closed))
        return launched

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        return self._start(lambda: jax.device_get(call()))

    def close(self) -> None:
        self._closed = True
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _start(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        if not self._pool:
            return finished(function(*args))
        return self._pool.submit(_in_precision, self._x64, function, *args)


def _in_precision(x64: bool, function: Callable[..., Any], *args: Any) -> Any:
    """`with jax.enable_x64()` holds only in the thread that says it."""
    if x64 == _is_x64():
        return function(*args)
    with jax.enable_x64(x64):
        return function(*args)


def _is_x64() -> bool:
    return bool(jax.enable_x64.value)
