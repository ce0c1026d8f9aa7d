"""Light jobs on a CPU, where a call costs as much as its arithmetic: several to a call."""

import collections
import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim import loops
from afl_sim.clients import Job, Result, Training
from afl_sim.data.dataset import Batch
from afl_sim.execution.kernels import Kernels
from afl_sim.records import Tree

GROUP = 5


class Grouped:
    """Trains up to `GROUP` jobs, one after another, and does not wait for them."""

    def __init__(self, training: Training, kernels: Kernels) -> None:
        self._training, self._kernels, self._call = training, kernels, jax.jit(self._one_by_one)
        # Fresh memory for each call would cost a tenth of the rate in page faults.
        self._lent: collections.deque[tuple[Batch, Any]] = collections.deque()

    def train(self, jobs: list[Job]) -> list[Result]:
        indices, batches = np.array([self._training.plan(job)[0] for job in jobs]), self._buffers()
        for key, array in self._training.data.train.items():
            array.take(indices, 0, batches[key][: len(jobs)], "clip")  # "raise" would copy twice
        ids = np.zeros((GROUP, len(jobs[0].ids)), np.uint32)
        ids[: len(jobs)] = [job.ids for job in jobs]
        results = self._call(loops.pad([job[:-1] for job in jobs], GROUP), ids, batches)
        self._lent.append((batches, results[-1].loss))
        return results[: len(jobs)]

    def _buffers(self) -> Batch:
        """JAX reads them in place, so they are free again only when their call has ended."""
        with contextlib.suppress(IndexError):
            batches, loss = self._lent.popleft()
            if loss.is_ready():
                return batches
            self._lent.appendleft((batches, loss))
        client = self._training.client
        return {
            key: _aligned((GROUP, client.steps, client.batch_size, *x.shape[1:]), x.dtype)
            for key, x in self._training.data.train.items()
        }

    def _one_by_one(self, models: list[Tree], ids: jax.Array, batches: Batch) -> list[Result]:
        # The steps of all jobs in a row, so that no job's batches are copied out.
        steps = {key: x.reshape(-1, *x.shape[2:]) for key, x in batches.items()}

        def train(first: jax.Array, job: Job) -> tuple[jax.Array, Result]:
            result = self._kernels.all_steps(job, lambda step: loops.row(steps, first + step))
            return first + int(self._training.client.steps), result

        jobs, count = Job._make([*loops.stack(models), ids]), jnp.count_nonzero(ids[:, -1])
        return loops.scan_first(count, train, jnp.int32(0), jobs, "cpu")[1]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX copies an array that does not start at a multiple of 64."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)
