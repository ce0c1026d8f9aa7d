"""The core's transition on a dense state: for one row of a segment, and for all in turn."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim import core
from afl_sim.base.records import Tree
from afl_sim.core import SERVER, Job, Result, Route, Row, Sparse, Spec, State
from afl_sim.drivers import loops
from afl_sim.drivers.scan import stores
from afl_sim.drivers.scan.segments import Rounds


class Layout(NamedTuple):
    """What is known of all rows before they are traced. Each False spares some work."""

    counts: Sequence[int]  # of the arrivals that a commit may follow
    has_gaps: bool  # some places are not used
    may_stay_open: bool
    steps_vary: bool
    is_masked: bool = True  # it computes a commit also where there is none, and needs no branch


@dataclasses.dataclass(frozen=True)
class DenseStep:
    spec: Spec
    layout: Layout
    consts: Tree
    examples: dict[str, Any]  # for each link with a sampler
    repeats_jobs: bool = False  # in a gradient, which spares keeping every local step

    def __call__(self, state: State, row: Rounds) -> tuple[State, tuple[jax.Array, jax.Array]]:
        """Also gives the arrivals' losses, and whether the new version is finite."""
        links = [functools.partial(self._over, name) for name in self.spec.links]
        return jax.lax.switch(row.link, links, state, row) if links[1:] else links[0](state, row)

    def _over(self, name: str, state: State, row: Rounds) -> tuple[State, Any]:
        versions = state.versions.flushed()
        starts = stores.take(versions.rows, row.slots[:, 2])  # one gather serves all jobs
        arrivals = starts, row.packed_ids, row.slots, row.is_real, row.batches.get(name)
        nodes, losses = jax.lax.scan(functools.partial(self._arrive, name), state.nodes, arrivals)
        route = self._route(name, row.packed_ids[-1], row.slots[-1], row.made)
        commit, state = functools.partial(self._commit, route), State(versions, nodes)
        if not self.layout.may_stay_open:
            state, is_finite = commit(state)
        elif self.layout.is_masked:
            state, is_finite = _where(row.made >= 0, commit(state), (state, True))
        else:
            state, is_finite = jax.lax.cond(row.made >= 0, commit, lambda same: (same, True), state)
        return state, (losses, is_finite)

    def _arrive(self, name: str, nodes: Any, given: Any) -> tuple[Any, jax.Array]:
        (start, ids, slots, is_real, drawn), link = given, self.spec.links[name]
        ends = {link.senders, link.receivers} - {SERVER}
        flushed = {group: nodes[group].flushed() for group in sorted(ends)}
        state = State(Sparse(start), nodes | flushed)
        train: Any = functools.partial(self._train, name)
        train = jax.checkpoint(train, prevent_cse=False) if self.repeats_jobs else train
        route = self._route(name, ids, slots, None)
        later = core.arrive(self.spec, self.consts, state, route, lambda job: train(job, drawn))
        state, loss = _where(is_real, later, (state, 0.0)) if self.layout.has_gaps else later
        return state.nodes, loss

    def _route(self, name: str, ids: jax.Array, slots: jax.Array, made: Any) -> Route:
        link = self.spec.links[name]
        sender = 0 if link.senders == SERVER else slots[0]
        return Route(name, sender, 0 if link.receivers == SERVER else slots[1], 0, made, ids)

    def _train(self, name: str, job: Job, drawn: Any) -> Result:
        worker = self.spec.links[name].worker
        if drawn is None:
            return core.train(worker, job)

        def batch_at(step: jax.Array) -> Any:
            return stores.take(self.examples[name], loops.row(drawn[0], step))

        counts = drawn[1] if self.layout.steps_vary else None
        return core.train(worker, job, len(drawn[1]), batch_at, counts)

    def _commit(self, route: Route, state: State) -> tuple[State, jax.Array]:
        link = self.spec.links[route.link]
        commit = functools.partial(core.commit, self.spec, self.consts, route=route)
        if not (link.rule.size and (sizes := link.rule.sizes(self.layout.counts))):
            return commit(state)
        size = link.rule.size(state.nodes[link.receivers].get(route.receiver))
        commits = [functools.partial(commit, size=count) for count in sizes]
        return jax.lax.switch(jnp.array(sizes).searchsorted(size), commits, state)


def scan(
    step: DenseStep, state: State, rounds: Rounds, wanted: Sequence[int], measure: Any
) -> tuple[State, jax.Array, Row]:
    """Gives the last state, the losses, and the measurements, which are NaN from a divergence on.

    Args:
        wanted: the rows of `rounds` after which to measure. -1 stands for the start.
        measure: `(state, whether it is wanted) -> arrays`.
    """

    def one_row(state: State, given: Any) -> tuple[State, Any]:
        state, outcomes = step(state, given[0])
        return state, (outcomes, measure(state, given[1]))

    rows = np.array(wanted, int)
    is_wanted = np.isin(np.arange(len(rounds.made)), rows)
    before = measure(state, True) if -1 in wanted else None
    state, ((losses, is_finite), found) = jax.lax.scan(one_row, state, (rounds, is_wanted))
    if before:  # as the last, where -1 finds it
        found = {name: jnp.append(x, before[name][None], axis=0) for name, x in found.items()}
    has_diverged = jnp.isinf(losses).any(axis=1) | ~is_finite
    is_sound = (jnp.cumsum(has_diverged)[rows] == 0) | (rows < 0)
    return state, losses, {k: jnp.where(is_sound, x[rows].T, jnp.nan).T for k, x in found.items()}


def _where(condition: jax.Array, new: Tree, old: Tree) -> Tree:
    """It leaves alone what has not changed, such as the rows of a store."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)
