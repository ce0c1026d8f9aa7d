"""A spec as JAX sees it. Tracing finds the faults of users' functions without running them."""

import functools
from typing import Any

import jax
import numpy as np

from afl_sim import core
from afl_sim.base.records import rows_like
from afl_sim.core import SERVER, Ids, Job, Link, Round, Spec, Worker


def example_job(spec: Spec, link: Link) -> Job:
    node = {name: spec.shapes[link.senders][name] for name in link.worker.reads}
    ids = np.zeros(len(Ids._fields) - 1 + len(spec.schedule.number_names), np.uint32)
    return Job(spec.shapes[SERVER]["model"], node, spec.consts, ids)


def local_step(worker: Worker) -> Any:
    """`(job, progress, batch, count) -> progress`, jitted."""
    return jax.jit(lambda *arguments: worker.step(*arguments, worker.gradient))


def of_workers(spec: Spec) -> list[Any]:
    """Each one's `begin`, `step` and `finish`."""
    found = []
    for link in spec.links.values():
        worker, job = link.worker, example_job(spec, link)
        found.append(begin := jax.jit(worker.begin).trace(job))
        if sampler := worker.sampler:
            batch = rows_like(sampler.examples, sampler.batch_size)
            found.append(local_step(worker).trace(job, begin.out_info, batch, np.int32(0)))
        found.append(jax.jit(worker.finish).trace(job, begin.out_info))
    return found


def of_rules(spec: Spec) -> list[Any]:
    """The first nodes, and each link's `add` and `commit`."""
    found = [jax.jit(spec.init).trace(spec.model)]
    for link in spec.links.values():
        job, receiver = example_job(spec, link), spec.shapes[link.receivers]
        message, _ = jax.eval_shape(functools.partial(core.train, link.worker), job)

        def commit(receiver: Any, job: Job, link: Link = link) -> Any:
            size = spec.schedule.buffer_size if link.rule.size else None
            return link.rule.commit(receiver, Round(job.ids, job.consts, size))

        added = jax.jit(link.rule.add).trace(receiver, spec.shapes[link.senders], message, job)
        found += [added, jax.jit(commit).trace(receiver, job)]
    return found
