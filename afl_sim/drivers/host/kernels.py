"""The two ways to run a job: compiled whole, or stepped from the host."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.base.records import count_bytes
from afl_sim.clients.client import count_steps
from afl_sim.clients.job import Job, Progress, Result, Training
from afl_sim.data import Data
from afl_sim.data.dataset import Batch
from afl_sim.drivers import loops, tuning
from afl_sim.drivers.cost import count_operations
from afl_sim.drivers.sharing import Jit
from afl_sim.rewrites import interpreter


class Kernels:
    """The jitted calls of a job. With `many`, `jit` maps each over a leading axis of jobs.

    `jit` gives a job its frozen parameters, and `shared` compiles a function as it is.

    Attributes:
        traced_step: one local step, as JAX sees it.
        compiled_whole: whether a job is one call. Otherwise the host calls for its steps.
        steps_gathered: for how many steps a call gets batches.
        operations: roughly the arithmetic of the longest job.
        short: whether a whole job takes a few milliseconds at most.
        is_small: whether its arguments are.
        worth_grouping: whether it is both, and on a CPU.
    """

    def __init__(
        self,
        training: Training,
        example: Job,
        platform: str,
        jit: Jit,
        shared: Jit,
        many: bool = False,
    ) -> None:
        client, self._training, self._many = training.client, training, many
        self._on_cpu = platform == "cpu"
        # Jitted here so that the look at it below and the kernels share one trace.
        self._step = jax.jit(training.step)
        self._masked = client.epochs is not None or client.steps > tuning.MAX_STEPS_COMPILED_WHOLE
        self._step_arguments = (
            example,
            jax.eval_shape(training.begin, example),
            training.batch_shapes(),
            jax.ShapeDtypeStruct((), jnp.int32) if self._masked else None,
        )
        self.traced_step, self._shared_step = (
            self._step.trace(*self._step_arguments),
            shared(self._step),
        )
        self.result_shapes = jax.eval_shape(training.finish, example, self.traced_step.out_info)
        loops_are_slow = self._on_cpu and convolves(self.traced_step.jaxpr)
        self._steps_in_a_call = 1 if loops_are_slow else tuning.STEPS_IN_A_CALL
        self.compiled_whole = not (self._masked or loops_are_slow)
        self.steps_gathered = client.steps if self.compiled_whole else self._steps_in_a_call
        limit = tuning.SHORT_JOB_OPERATIONS_ON_CPU if self._on_cpu else tuning.SHORT_JOB_OPERATIONS
        self.operations = int(count_steps(client, training.data.sizes.max())) * count_operations(
            self.traced_step.jaxpr
        )
        self.short = self.compiled_whole and self.operations <= limit
        self.is_small = not loops_are_slow and _is_small(training, example)
        self.worth_grouping = self.short and self._on_cpu and self.is_small
        self._whole, self._begin, self._advance, self._finish = (
            jit(function)
            for function in (self.on_batches, training.begin, self._some_steps, training.finish)
        )

    def train(
        self,
        job: Job,
        indices: np.ndarray,
        counts: np.ndarray,
        gather: Callable[[np.ndarray], Batch],
        put: Callable[[np.ndarray], Any] = np.asarray,
        *,
        usual_steps: bool,
    ) -> Result:
        """Runs the plan (`indices`, `counts`), in which a count of 0 marks a step to leave out."""
        if self.compiled_whole and usual_steps:
            return self._whole(job, gather(indices))
        progress, steps = self._begin(job), counts.shape[-1]
        for first in range(0, steps, self._steps_in_a_call):
            chunk = np.arange(first, first + self._steps_in_a_call)
            batches = gather(indices.take(chunk, axis=-2, mode="clip"))
            live = counts.take(chunk, axis=-1, mode="clip") * (chunk < steps)
            progress = self._advance(job, progress, batches, put(live))
            if self._on_cpu:
                progress.steps.block_until_ready()  # or calls queue up, each with its own model
        return self._finish(job, progress)

    def step_memory(self) -> Any:
        """XLA's account of one local step."""
        kernel: Any = self._shared_step.find(*self._step_arguments)  # type: ignore[attr-defined]
        return kernel.func.lower(*kernel.args, *self._step_arguments).compile().memory_analysis()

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

        if self._steps_in_a_call > 1:
            count = jnp.count_nonzero(counts)
            return loops.repeat(count, len(counts), step, progress, self._many or not self._on_cpu)
        if self._many:
            return optax.tree.where(counts[0] > 0, step(0, progress), progress)
        return step(0, progress)


def with_frozen(jit: Jit, frozen: Any) -> Jit:
    """For functions of a job, which then get the frozen parameters as an argument."""

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        kernel = jit(function)
        return lambda job, *rest: kernel(job._replace(frozen=frozen), *rest)

    return jit if frozen is None else compiled


def convolves(jaxpr: Any) -> bool:
    """On a CPU, XLA picks fast layouts for convolutions only outside loops."""
    return interpreter.uses(jaxpr, ["conv_general_dilated"])


def example_bytes(data: Data) -> float:
    return count_bytes(data.train) / len(data.clients)


def _is_small(training: Training, job: Job) -> bool:
    batch_bytes = example_bytes(training.data) * training.batch_size
    small_batches = (
        batch_bytes * int(count_steps(training.client, training.data.sizes.max()))
        <= tuning.SMALL_JOB_BATCH_BYTES
    )
    return small_batches and max(map(count_bytes, job)) <= tuning.SMALL_MODEL_BYTES_ON_CPU
