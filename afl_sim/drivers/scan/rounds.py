"""The step on a dense state, one round at a time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators.protocol import RoundSize
from afl_sim.base.records import Tree
from afl_sim.clients.job import Job, Progress, Result
from afl_sim.core.asm import Snapshot
from afl_sim.core.state import Buffer, ClientState
from afl_sim.core.step import Step, StepInfo
from afl_sim.data.dataset import Batch
from afl_sim.drivers.scan import stores
from afl_sim.drivers.scan.stretches import Rounds


class Dense(NamedTuple):
    """A state's arrays. `history` and `clients` have a row for each slot."""

    history: Snapshot  # which may lack the current version
    current: Snapshot
    buffer: Buffer
    clients: ClientState


class Layout(NamedTuple):
    """What is known of all rounds before they are traced. Each False spares some work."""

    sizes: tuple[int, ...]  # that occur, where the rule must be told
    has_gaps: bool  # some places are not used
    may_stay_open: bool
    steps_vary: bool
    is_masked: bool = True  # it computes a commit also where there is none, and needs no branch


@dataclasses.dataclass(frozen=True)
class DenseStep:
    step: Step
    layout: Layout
    examples: Batch
    frozen: Tree
    repeats_jobs: bool = False  # in a gradient, which spares keeping every local step

    def round(self, dense: Dense, own: Rounds) -> tuple[Dense, StepInfo]:
        """`own` is one row of the rounds."""
        # Written just before it is read, the history changes in place. One gather serves all jobs.
        history = stores.put(dense.history, own.current_slot, dense.current)
        starts = stores.take(history, own.start_slot)
        arrivals = starts, own._replace(commit_ids=None, current_slot=None, size=None)
        (buffer, clients), losses = jax.lax.scan(self._arrive, dense[2:], arrivals)
        arguments = buffer, dense.current
        if not self.layout.may_stay_open:
            made = self._commit(own, *arguments)
        elif self.layout.is_masked:
            made = optax.tree.where(own.size > 0, self._commit(own, *arguments), (*arguments, True))
        else:
            commit = functools.partial(self._commit, own)
            made = jax.lax.cond(own.size > 0, commit, lambda *same: (*same, True), *arguments)
        buffer, current, is_finite = made
        return Dense(history, current, buffer, clients), StepInfo(losses, is_finite)

    def _arrive(self, carry: Any, given: tuple[Snapshot, Rounds]) -> tuple[Any, jax.Array]:
        (buffer, clients), (start, own) = carry, given
        client, slot = stores.take_to_replace(clients, own.client_slot)
        train = jax.checkpoint(self._train, prevent_cse=False) if self.repeats_jobs else self._train
        ids = own.job_ids, own.arrival_ids, own.index
        after = self.step.arrive(
            buffer, client, start, ids, lambda job: train(job, own.examples, own.counts)
        )
        if self.layout.has_gaps:
            after = optax.tree.where(own.index >= 0, after, (buffer, client, jnp.float32(0)))
        buffer, client, loss = after
        return (buffer, stores.put(clients, slot, client)), loss

    def _train(self, job: Job, examples: jax.Array, counts: jax.Array) -> Result:
        training, job = self.step.training, job._replace(frozen=self.frozen)

        def step(progress: Progress, given: tuple[jax.Array, jax.Array]) -> tuple[Progress, None]:
            rows, count = given
            batch = stores.take(self.examples, rows)
            if not self.layout.steps_vary:
                return training.step(job, progress, batch, None), None
            later = training.step(job, progress, batch, jnp.maximum(count, 1))
            return optax.tree.where(count > 0, later, progress), None

        progress, _ = jax.lax.scan(step, training.begin(job), (examples, counts))
        return training.finish(job, progress)

    def _commit(self, own: Rounds, buffer: Buffer, old: Snapshot) -> tuple[Buffer, Snapshot, Any]:
        if not (sizes := self.layout.sizes):
            return self.step.commit(buffer, old, own.commit_ids, None)
        commits = [functools.partial(self.step.commit, size=RoundSize(n)) for n in sizes]
        place = jnp.array(sizes).searchsorted(buffer.tally.accepted)
        return jax.lax.switch(place, commits, buffer, old, own.commit_ids)
