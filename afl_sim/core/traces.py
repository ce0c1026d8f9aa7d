"""The step as JAX sees it. Tracing finds the faults of users' functions without running them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.aggregators.protocol import RoundSize, Update
from afl_sim.clients.job import Job, JobIds
from afl_sim.core.step import ArrivalIds, Shapes, Step


def example_job(step: Step, shapes: Shapes) -> Job:
    job = step.job(shapes.snapshot, shapes.client, np.zeros(len(JobIds._fields), np.uint32))
    return job._replace(frozen=step.training.task.frozen)


def of_client(step: Step, shapes: Shapes) -> list[Any]:
    """A client's first state, and a job's three parts."""
    training, job = step.training, example_job(step, shapes)
    begin = jax.jit(training.begin).trace(job)
    batch, count = training.batch_shapes(), np.int32(0)
    local_step = jax.jit(training.step).trace(job, begin.out_info, batch, count)
    finish = jax.jit(training.finish).trace(job, local_step.out_info)
    return [jax.jit(training.initial_kept).trace(*shapes.snapshot[:2]), begin, local_step, finish]


def of_server(step: Step, shapes: Shapes) -> list[Any]:
    """The first arrays, `add` and `commit`."""
    (params, stats, shared), number = shapes.snapshot, jnp.zeros((), jnp.float32)
    update = Update(
        params, params, shared, stats, number, jnp.int32(1), number, 0, shapes.client.kept
    )
    ids, size = np.zeros(len(ArrivalIds._fields), np.uint32), step.population.buffer_size
    return [
        jax.jit(step.init).trace(params, stats),
        jax.jit(step.add).trace(shapes.buffer, shapes.client, update, ids),
        jax.jit(step.commit).trace(shapes.buffer, shapes.snapshot, ids[:2], RoundSize(size)),
    ]
