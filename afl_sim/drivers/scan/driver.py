"""`run` for small jobs: the scan's round in a compiled loop, a stretch at a time."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from afl_sim.core import divergence
from afl_sim.core.state import State, make_row
from afl_sim.core.step import StepInfo
from afl_sim.drivers import loops, tuning
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host.pipeline import Steps
from afl_sim.drivers.scan import states, stretches
from afl_sim.drivers.scan.rounds import Dense, DenseStep, Layout
from afl_sim.drivers.scan.stretches import Rounds, Stretch
from afl_sim.timing import Event
from afl_sim.timing.schedule import stretch as events_of


class Driver:
    """All shapes follow from the simulation, so one kernel serves wherever a run is cut."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._parts = engine, engine.parts
        schedule = self._parts.schedule
        self._rounds = max(1, tuning.ARRIVALS_IN_A_SCAN // schedule.buffer_size)
        arrivals = self._rounds * schedule.buffer_size
        self._clients = min(schedule.num_clients, arrivals) + 1
        self._versions = min(schedule.num_clients, arrivals + self._rounds) + 2
        self._kernel = engine.jit(self._some_rounds)

    def steps(
        self, state: State, rounds: int | None, time: float | None, every_round: bool
    ) -> Steps:
        """The states at evaluations and at the ends of stretches, with any row that is due."""
        parts, eval_every = self._parts, self._parts.evaluator.settings.every
        every = 1 if every_round or parts.accountant else eval_every
        events = events_of(parts.schedule, state.arrivals, rounds, time)
        upcoming = functools.partial(_first_rounds, events, self._rounds)
        some = upcoming()
        while some:
            stretch = stretches.follow(state.asm, some)
            dense, planned = self._arrays(state, stretch)
            for span in _spans(state.version, stretch, every):
                later, info = self._call(dense, planned, span)
                some = some if span.start else upcoming()  # while the kernel runs
                losses, is_finite = map(np.asarray, info)
                if (bad := self._first_diverged(StepInfo(losses, is_finite))) is not None:
                    if sound := range(span.start, bad):
                        dense = self._call(dense, planned, sound)[0]
                        yield states.advanced(state, dense, stretch, sound), None
                    divergence.check(stretch.events[bad], StepInfo(losses[bad], is_finite[bad]))
                version, dense = state.version, later
                state, row = states.advanced(state, dense, stretch, span), None
                if state.version > version:
                    state = parts.accounted(state)
                    if not state.version % eval_every:
                        row = make_row(state, self._engine.evaluate(state))
                yield state, row

    def _arrays(self, state: State, stretch: Stretch) -> tuple[Dense, Rounds]:
        first, buffered = state.arrivals, state.counts.open_round.arrivals
        steps = int(self._parts.workload.steps.max())
        rounds = stretches.as_arrays(self._parts, stretch, first, buffered, steps)
        filled = Rounds(*(np.resize(own, (self._rounds, *own.shape[1:])) for own in rounds))
        dense = states.to_dense(state, stretch, self._versions, self._clients)
        return jax.device_put((dense, filled), self._engine.device)

    def _call(self, dense: Dense, rounds: Rounds, span: range) -> tuple[Dense, StepInfo]:
        limits = np.array([span.start, span.stop], np.int32)
        return self._kernel(dense, rounds, limits, *self._constants)

    @functools.cached_property
    def _constants(self) -> Any:
        training = self._parts.training
        return jax.device_put((training.data.train, training.task.frozen), self._engine.device)

    def _some_rounds(self, dense: Dense, rounds: Rounds, limits: Any, *constants: Any) -> Any:
        parts = self._parts
        is_sized, largest = parts.step.is_sized(dense.buffer.aggregator), rounds.index.shape[1]
        sizes = tuple(range(1, largest + 1)) if is_sized else ()
        layout = Layout(sizes, True, True, parts.training.client.epochs is not None)
        step = DenseStep(parts.step, layout, *constants)

        def turn(index: jax.Array, carry: Any) -> Any:
            dense, own = step.round(carry[0], loops.row(rounds, index))
            return dense, jax.tree.map(lambda rows, x: rows.at[index].set(x), carry[1], own)

        blank = StepInfo(np.zeros(rounds.index.shape, np.float32), np.ones(self._rounds, bool))
        return jax.lax.fori_loop(limits[0], limits[1], turn, (dense, blank))

    def _first_diverged(self, info: StepInfo) -> int | None:
        is_sound = np.isfinite(info.losses).all(axis=1) & info.is_finite
        return None if self._parts.step.skip_nonfinite or is_sound.all() else int(is_sound.argmin())


def _spans(version: int, stretch: Stretch, every: int) -> Iterator[range]:
    """They end at each multiple of `every`, before a round that stays open, and at the end."""
    count, closed = len(stretch.events), len(stretch.live_versions)
    ends = sorted({*range(every - version % every, count, every), closed, count} - {0})
    return itertools.starmap(range, itertools.pairwise([0, *ends]))


def _first_rounds(events: Iterator[Event], count: int) -> list[Event]:
    taken = []
    for event in events:
        taken.append(event)
        if not (count := count - event.committed):
            break
    return taken
