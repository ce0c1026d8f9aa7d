"""Short jobs of a small model on a CPU, several to a call."""

import collections
import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base.records import Tree
from afl_sim.core import Job, Result
from afl_sim.drivers import loops, tuning
from afl_sim.drivers.host.kernels import Batch, Kernels
from afl_sim.drivers.sharing import Jit


class GroupedJobs:
    """Trains up to `capacity` jobs, one after another, and does not wait for them."""

    def __init__(self, kernels: Kernels, jit: Jit) -> None:
        self.capacity = tuning.JOBS_IN_A_GROUP
        self._sampler, self._kernels, self._call = kernels.sampler, kernels, jit(self._one_by_one)
        # Fresh memory for each call would cost a tenth of the rate in page faults.
        self._lent: collections.deque[tuple[Batch, Any]] = collections.deque()

    def train(self, jobs: list[Job]) -> list[Result]:
        without_ids, ids = loops.split_ids(loops.pad(jobs, self.capacity))
        (indices, _), batches = self._sampler.draw(ids[: len(jobs)]), self._buffers()
        for key, array in self._sampler.examples.items():
            array.take(indices, 0, batches[key][: len(jobs)], "clip")  # "raise" would copy twice
        ids[len(jobs) :] = 0
        results = self._call(jobs[0].consts, without_ids, ids, batches)
        self._lent.append((batches, jax.tree.leaves(results[-1])[0]))
        return results[: len(jobs)]

    def _buffers(self) -> Batch:
        """JAX reads them in place, so they are free again only when their call has ended."""
        with contextlib.suppress(IndexError):
            batches, output = self._lent.popleft()
            if output.is_ready():
                return batches
            self._lent.appendleft((batches, output))
        shape = self.capacity, self._kernels.most_steps, self._sampler.batch_size
        examples = self._sampler.examples
        return {key: _aligned((*shape, *x.shape[1:]), x.dtype) for key, x in examples.items()}

    def _one_by_one(
        self, consts: Tree, without_ids: Tree, ids: jax.Array, batches: Batch
    ) -> list[Result]:
        # The steps of all jobs in a row, so that no job's batches are copied out.
        steps = {key: x.reshape(-1, *x.shape[2:]) for key, x in batches.items()}

        def train(first: jax.Array, job: Job) -> tuple[jax.Array, Result]:
            job = job._replace(consts=consts)
            result = self._kernels.all_steps(job, lambda step: loops.row(steps, first + step))
            return first + self._kernels.most_steps, result

        jobs = loops.stack_jobs(without_ids, ids)
        count = ids.any(axis=1).sum()  # the ids of padding are all 0, and no client's size is
        shapes = self._kernels.result_shapes
        blank = jax.tree.map(lambda x: jnp.zeros((self.capacity, *x.shape), x.dtype), shapes)
        results = loops.scan_first(count, train, jnp.int32(0), jobs, blank, is_masked=False)[1]
        return loops.unstack(results, self.capacity)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX copies an array that does not start at a multiple of 64."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)
