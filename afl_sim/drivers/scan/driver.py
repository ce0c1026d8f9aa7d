"""`run` for small jobs: the step in a compiled loop, a stretch of arrivals at a time."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from afl_sim.core import divergence, time_grid
from afl_sim.core.counts import Row
from afl_sim.core.state import State, make_row
from afl_sim.core.step import StepInfo
from afl_sim.drivers import loops, tuning
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host.pipeline import Steps
from afl_sim.drivers.scan import states, stretches
from afl_sim.drivers.scan.rounds import Dense, DenseStep, Layout
from afl_sim.drivers.scan.stretches import Rounds, Stretch
from afl_sim.drivers.sharing import SweepCache
from afl_sim.timing.schedule import stretch as events_of


class Planned(NamedTuple):
    stretch: Stretch
    rounds: Rounds  # on the device
    start: float  # the time of the state that it follows


class Driver:
    """All shapes follow from the simulation, so one kernel serves wherever a run is cut.

    With `is_masked`, a call takes a fixed, small number of turns, as an accelerator needs.
    """

    def __init__(self, engine: Engine, is_masked: bool = False) -> None:
        self._engine, self._parts, self._is_masked = engine, engine.parts, is_masked
        self._length, count = tuning.ARRIVALS_IN_A_SCAN, self._parts.schedule.num_clients
        self._slots = min(count, 2 * self._length) + 2, min(count, self._length) + 1
        self.kernel = engine.jit(self._some_arrivals)

    def steps(
        self, state: State, rounds: int | None, time: float | None, every_round: bool
    ) -> Steps:
        """The states at evaluations and at the ends of stretches, with any row that is due."""
        plans = self.plans(state, rounds, time)
        upcoming = next(plans, None)
        while planned := upcoming:
            stretch, dense = planned.stretch, self.dense(state, planned)
            for span in self.spans(planned, every_round):
                later, info = self.kernel(dense, *self.arguments(planned, span))
                upcoming = upcoming if span.start else next(plans, None)  # while the kernel runs
                losses, is_finite = map(np.asarray, info)
                if (bad := self.first_diverged(StepInfo(losses, is_finite))) is not None:
                    yield from self._last_sound(state, dense, planned, range(span.start, bad))
                    divergence.check(stretch.events[bad], StepInfo(losses[bad], is_finite[bad]))
                (state, row), dense = self.advance(state, later, planned, span), later
                yield state, row

    def plans(self, state: State, rounds: int | None, time: float | None) -> Iterator[Planned]:
        parts, cache = self._parts, self._engine.cache
        span = state.arrivals, rounds, time
        key = parts.schedule, parts.training.data, parts.step.seed, parts.training.work, *span
        shared = cache.plans if isinstance(cache, SweepCache) else None
        if shared and key in shared:
            yield from shared[key]
            return
        made: list[Planned] = []
        for planned in self._make_plans(state, rounds, time):
            if shared is not None and len(made) <= tuning.MAX_PLANS_SHARED:
                made.append(planned)
            yield planned
        if shared is not None and len(made) <= tuning.MAX_PLANS_SHARED:
            shared.clear()
            shared[key] = made

    def dense(self, state: State, planned: Planned) -> Dense:
        dense = states.to_dense(state, planned.stretch, *self._slots)
        return jax.device_put(dense, self._engine.device)

    def spans(self, planned: Planned, every_round: bool) -> Iterator[range]:
        """They end at each evaluation, after the last round that is whole, and at the end."""
        events = [row[0] for row in planned.stretch.events]
        evaluation = self._parts.evaluator.settings
        commits = [place for place, event in enumerate(events, 1) if event.committed]
        if not (every_round or self._parts.accountant):
            due = (end for end in commits if evaluation.is_due(events[end - 1].round))
            commits = [*due, *commits[-1:]]
        if evaluation.interval:
            commits += time_grid.cuts(evaluation.interval, planned.start, events).values()
        return itertools.starmap(range, itertools.pairwise(sorted({0, *commits, len(events)})))

    def arguments(self, planned: Planned, span: range) -> tuple[Any, ...]:
        """Those of the kernel, after the dense state."""
        return planned.rounds, np.array([span.start, len(span)], np.int32), *self._constants

    def first_diverged(self, info: StepInfo) -> int | None:
        is_sound = np.isfinite(info.losses[:, 0]) & info.is_finite
        return None if self._parts.step.skip_nonfinite or is_sound.all() else int(is_sound.argmin())

    def advance(
        self, state: State, dense: Dense, planned: Planned, span: range
    ) -> tuple[State, Row | None]:
        later = states.advanced(state, dense, planned.stretch, span)
        if later.version == state.version:
            return later, None
        later = self._parts.accounted(later)
        is_due = self._parts.evaluator.settings.is_due(later.version)
        return later, make_row(later, self._engine.evaluate(later)) if is_due else None

    def _last_sound(self, state: State, dense: Dense, planned: Planned, span: range) -> Steps:
        """The state after the last whole round in that span, if there is one."""
        if ends := [place + 1 for place in span if planned.stretch.events[place][0].committed]:
            span = range(span.start, ends[-1])
            dense, _ = self.kernel(dense, *self.arguments(planned, span))
            yield self.advance(state, dense, planned, span)

    def _make_plans(
        self, state: State, rounds: int | None, time: float | None
    ) -> Iterator[Planned]:
        parts, history, start = self._parts, state.asm, time_grid.time_of(state)
        first, buffered = state.arrivals, state.counts.open_round.arrivals
        events, steps = events_of(parts.schedule, first, rounds, time), parts.workload.steps.max()
        while some := list(itertools.islice(events, self._length)):
            stretch = stretches.follow(history, some, flat=True)
            arrays = stretches.as_arrays(parts, stretch, first, buffered, int(steps))
            filled = Rounds(*(own.take(np.arange(self._length), 0, mode="clip") for own in arrays))
            history, first = stretch.history, first + len(some)
            buffered += len(some) - int(arrays.size.sum())
            yield Planned(stretch, jax.device_put(filled, self._engine.device), start)
            start = some[-1].commit_time or some[-1].time

    @functools.cached_property
    def _constants(self) -> Any:
        training = self._parts.training
        return jax.device_put((training.data.train, training.task.frozen), self._engine.device)

    def _some_arrivals(self, dense: Dense, rounds: Rounds, span: Any, *constants: Any) -> Any:
        step, size = self._parts.step, self._parts.schedule.buffer_size
        layout = Layout(
            sizes=step.sizes(dense.buffer.aggregator, range(1, size + 1)),
            has_gaps=False,
            may_stay_open=size > 1 or step.population.rounds_vary,
            steps_vary=step.training.client.epochs is not None,
            is_masked=self._is_masked,
        )
        dense_step = DenseStep(step, layout, *constants)

        def turn(count: jax.Array, carry: Any) -> Any:
            index = span[0] + count
            dense, own = dense_step.round(carry[0], loops.row(rounds, index))
            return dense, jax.tree.map(lambda rows, x: loops.put(rows, x, index), carry[1], own)

        blank = StepInfo(np.zeros(rounds.index.shape, np.float32), np.ones(self._length, bool))
        return loops.repeat(span[1], tuning.MASKED_ARRIVALS, turn, (dense, blank), self._is_masked)
