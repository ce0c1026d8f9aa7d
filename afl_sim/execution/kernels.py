"""A job as jitted calls: one for the whole job where that is fastest, otherwise several."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim import loops
from afl_sim.clients import Job, Progress, Result, Training
from afl_sim.data.dataset import Batch
from afl_sim.execution.cost import count_operations
from afl_sim.records import count_bytes

_WHOLE = 128  # the most steps whose batches are gathered for one call
_BRIEF, _BRIEF_ON_CPU = 3e10, 5e7  # operations of a job that takes a few milliseconds at most
_LIGHT_MODEL, _LIGHT_BATCHES = 128e3, 2e6  # bytes
_CHUNK = 16  # steps in a call, where jobs differ in length


class Kernels:
    """The calls of a job. `lift` turns each into one over many jobs, with a leading axis.

    Attributes:
        one_call: whether a job is `all_steps`.
        brief: whether that call is so short that many may be queued, as they cannot be cancelled.
        light: whether it is on a CPU, and its arguments are small too.
    """

    def __init__(
        self,
        training: Training,
        example: Job,
        platform: str,
        lift: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
    ) -> None:
        client, self._training, self._lifted = training.client, training, lift is not None
        self._on_cpu = platform == "cpu"
        # Jitted here so that the look at it below and the kernels share one trace.
        self._step = jax.jit(training.step)
        self.one_call = client.epochs is None and client.steps <= _WHOLE
        self._masked = not self.one_call
        self.one_step = self._trace_step(example)
        # On a CPU, XLA picks fast layouts for convolutions only outside loops: 7 times faster.
        convolves = self._on_cpu and "conv_general_dilated" in str(self.one_step.jaxpr)
        self._chunk = 1 if convolves else _CHUNK
        self.one_call &= not convolves
        work = client.steps * count_operations(self.one_step.jaxpr)
        self.brief = self.one_call and work <= (_BRIEF_ON_CPU if self._on_cpu else _BRIEF)
        self.light = self.brief and self._on_cpu and _is_small(training, example)
        self._whole, self._begin, self._advance, self._finish = (
            jax.jit(lift(function) if lift else function)
            for function in (self.on_batches, training.begin, self._some_steps, training.finish)
        )

    def train(
        self,
        job: Job,
        indices: np.ndarray,
        counts: np.ndarray,
        gather: Callable[[np.ndarray], Batch],
        put: Callable[[np.ndarray], Any] = np.asarray,
    ) -> Result:
        """Runs the plan (`indices`, `counts`), in which a count of 0 marks a step to leave out."""
        if self.one_call:
            return self._whole(job, gather(indices))
        progress, steps = self._begin(job), counts.shape[-1]
        for first in range(0, steps, self._chunk):
            chunk = np.arange(first, first + self._chunk)
            batches = gather(indices.take(chunk, axis=-2, mode="clip"))
            live = counts.take(chunk, axis=-1, mode="clip") * (chunk < steps)
            progress = self._advance(job, progress, batches, put(live))
            if self._on_cpu:
                progress.steps.block_until_ready()  # or calls queue up, each with its own model
        return self._finish(job, progress)

    def all_steps(self, job: Job, batch_at: Callable[[jax.Array], Batch]) -> Result:
        def step(index: jax.Array, progress: Progress) -> Progress:
            return self._step(job, progress, batch_at(index), None)

        steps = self._training.client.steps
        progress = jax.lax.fori_loop(0, steps, step, self._training.begin(job))
        return self._training.finish(job, progress)

    def on_batches(self, job: Job, batches: Batch) -> Result:
        return self.all_steps(job, functools.partial(loops.row, batches))

    def _some_steps(self, job: Job, progress: Progress, batches: Batch, counts: Any) -> Progress:
        def step(index: Any, progress: Progress) -> Progress:
            batch = {key: array[index] for key, array in batches.items()}
            return self._step(job, progress, batch, counts[index] if self._masked else None)

        if self._chunk > 1:
            return jax.lax.fori_loop(0, jnp.count_nonzero(counts), step, progress)
        if self._lifted and self._masked:
            return optax.tree.where(counts[0] > 0, step(0, progress), progress)
        return step(0, progress)

    def _trace_step(self, job: Job) -> Any:
        size = self._training.client.batch_size
        batch = {
            key: jax.ShapeDtypeStruct((size, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
            for key, x in self._training.data.train.items()
        }
        count = jax.ShapeDtypeStruct((), jnp.int32) if self._masked else None
        return self._step.trace(job, jax.eval_shape(self._training.begin, job), batch, count)


def _is_small(training: Training, job: Job) -> bool:
    example = count_bytes(training.data.train) / len(training.data.clients)
    batches = example * training.client.steps * training.client.batch_size
    return max(map(count_bytes, job)) <= _LIGHT_MODEL and batches <= _LIGHT_BATCHES
