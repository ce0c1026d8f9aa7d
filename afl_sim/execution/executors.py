"""Executors that train each job on its own, and so give the same bits."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import jax
import numpy as np

from afl_sim.clients import Job, Result, Training
from afl_sim.data.dataset import Batch
from afl_sim.evaluation import Part
from afl_sim.execution.grouped import GROUP, Grouped
from afl_sim.execution.kernels import Kernels

Pending = Callable[[], Result]  # waits for a job


class Executor(Protocol):
    """A way to train jobs.

    Attributes:
        depth: how many arrivals ahead it is worth looking.
        lag: how many arrivals later a result's values are best read.
    """

    depth: int
    lag: int

    def launch(self, ready: dict[int, Job], needed: list[int]) -> dict[int, Pending]:
        """Starts any of the `ready` jobs, by arrival index, but at least those `needed`."""

    def evaluate(self, part: Callable[[], Part]) -> Future[Part]:
        """Starts a part of an evaluation."""


class Serial:
    """One job at a time. Only that job's model and batches go to `device`."""

    depth, lag = 1, 0

    def __init__(self, training: Training, kernels: Kernels, device: Any, home: Any) -> None:
        self._training, self.kernels, self._device, self._home = training, kernels, device, home
        light = kernels.light and device == home
        self.grouped = Grouped(training, kernels) if light else None

    def train(self, jobs: list[Job], abandoned: Callable[[], bool] = bool) -> list[Result]:
        if self.grouped:
            groups = (jobs[first : first + GROUP] for first in range(0, len(jobs), GROUP))
            return [result for group in groups for result in self.grouped.train(group)]
        examples, away = self._training.data.train, self._device != self._home

        def gather(indices: np.ndarray) -> Batch:
            if abandoned():
                raise concurrent.futures.CancelledError
            return {key: x.take(indices, axis=0) for key, x in examples.items()}

        results = []
        for job in jobs:
            moved = jax.device_put(job, self._device) if away else job
            result = self.kernels.train(moved, *self._training.plan(job), gather)
            results.append(jax.device_put(result, self._home) if away else result)
            results[-1].loss.block_until_ready()
        return results

    def launch(self, ready: dict[int, Job], needed: list[int]) -> dict[int, Pending]:
        return pending(list(ready), finished(self.train(list(ready.values()))))

    def evaluate(self, part: Callable[[], Part]) -> Future[Part]:
        return finished(jax.device_get(part()))


class Threaded:
    """A job on each thread. XLA spreads one small job over cores badly, and releases the GIL."""

    def __init__(self, serial: Serial, width: int) -> None:
        self._group = GROUP if serial.grouped else 1
        self.depth = 4 * width * self._group
        self.lag = self.depth // 2 if serial.grouped else 0
        self._serial, self._closed = serial, False
        self._pool = concurrent.futures.ThreadPoolExecutor(width, "afl_sim")

    def launch(self, ready: dict[int, Job], needed: list[int]) -> dict[int, Pending]:
        indices = sorted(ready)
        launched: dict[int, Pending] = {}
        while len(indices) >= self._group or (indices and needed):
            group, indices = indices[: self._group], indices[self._group :]
            jobs = [ready[index] for index in group]
            results = self._pool.submit(self._serial.train, jobs, lambda: self._closed)
            launched |= pending(group, results)
        return launched

    def evaluate(self, part: Callable[[], Part]) -> Future[Part]:
        return self._pool.submit(lambda: jax.device_get(part()))

    def close(self) -> None:
        self._closed = True
        self._pool.shutdown(cancel_futures=True)


def finished(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


def pending(indices: Sequence[int], results: Future[list[Result]]) -> dict[int, Pending]:
    def wait(place: int) -> Result:
        return results.result()[place]

    return {index: functools.partial(wait, place) for place, index in enumerate(indices)}
