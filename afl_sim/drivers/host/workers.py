"""The executor that trains each job on its own, and so gives the same bits as `step`."""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from afl_sim.clients.job import Job, Result, Training
from afl_sim.core.evaluation import Scores
from afl_sim.data.dataset import Batch
from afl_sim.drivers import tuning
from afl_sim.drivers.host.executor import Pending, finished, pending
from afl_sim.drivers.host.grouped import GroupedJobs
from afl_sim.drivers.host.kernels import Kernels
from afl_sim.drivers.sharing import Jit


class Worker:
    """Trains in the calling thread. Only a job's model and batches go to `device`.

    Attributes:
        capacity: the most jobs that one call of `train` takes.
    """

    def __init__(
        self, training: Training, kernels: Kernels, device: Any, home: Any, jit: Jit
    ) -> None:
        self._training, self._kernels, self._device, self._home = training, kernels, device, home
        self.groups = kernels.worth_grouping and device == home
        self._grouped = GroupedJobs(training, kernels, jit) if self.groups else None
        self.capacity = self._grouped.capacity if self._grouped else 1

    def train(self, jobs: list[Job], abandoned: Callable[[], bool] = bool) -> list[Result]:
        if not self._grouped:
            return [self._train_one(job, abandoned) for job in jobs]
        usual = [job for job in jobs if not job.ids.steps]
        results = iter(self._grouped.train(usual) if usual else ())
        return [self._train_one(job, abandoned) if job.ids.steps else next(results) for job in jobs]

    def _train_one(self, job: Job, abandoned: Callable[[], bool]) -> Result:
        away, plan = self._device != self._home, self._training.plan(job)

        def gather(indices: np.ndarray) -> Batch:
            if abandoned():
                raise concurrent.futures.CancelledError
            return {key: x.take(indices, axis=0) for key, x in self._training.data.train.items()}

        moved = jax.device_put(job, self._device) if away else job
        result = self._kernels.train(moved, *plan, gather, usual_steps=not job.ids.steps)
        result = jax.device_put(result, self._home) if away else result
        result.loss.block_until_ready()
        return result


class Workers:
    """A worker on each thread. XLA spreads one small job over cores badly, and releases the GIL."""

    def __init__(self, worker: Worker, threads: int) -> None:
        self._worker, self._closed = worker, False
        self._pool, self._x64 = None, _is_x64()
        self.look_ahead, self.read_lag = 1, 0
        if threads > 1:
            self._pool = concurrent.futures.ThreadPoolExecutor(threads, "afl_sim")
            self.look_ahead = tuning.LOOK_AHEAD * threads * worker.capacity
            self.read_lag = self.look_ahead // 2

    def launch(self, ready: dict[int, Job], needed: list[int]) -> dict[int, Pending]:
        indices, capacity = sorted(ready), self._worker.capacity
        launched: dict[int, Pending] = {}
        while len(indices) >= capacity or (indices and needed):
            group, indices = indices[:capacity], indices[capacity:]
            jobs = [ready[index] for index in group]
            launched |= pending(group, self._start(self._worker.train, jobs, lambda: self._closed))
        return launched

    def evaluate(self, score: Callable[[], Scores]) -> Future[Scores]:
        return self._start(lambda: jax.device_get(score()))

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
