"""`run` for small jobs: the transition in a compiled loop, a segment of arrivals at a time."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from afl_sim.core import State
from afl_sim.drivers import loops, tuning
from afl_sim.drivers.divergence import Served
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.scan import segments, states
from afl_sim.drivers.scan.rounds import DenseStep, Layout
from afl_sim.drivers.scan.segments import Rounds, Segment
from afl_sim.drivers.sharing import SweepCache
from afl_sim.timing import Event
from afl_sim.timing.schedule import events_until

# From the present time and the next events to the counts of them after which a state is wanted.
Cuts = Callable[[float, list[Event]], Iterable[int]]


class Planned(NamedTuple):
    segment: Segment
    events: list[Event]
    rounds: Rounds  # on the device
    now: float  # the time of the state that it follows


class Loop:
    """All shapes follow from the simulation, so one kernel serves wherever a run is cut.

    With `is_masked`, a call takes a fixed, small number of turns, as an accelerator needs.
    """

    def __init__(self, engine: Engine, is_masked: bool = False) -> None:
        self._engine, self._spec, self._is_masked = engine, engine.spec, is_masked
        self._length, self._device = tuning.ARRIVALS_IN_A_SCAN, engine.placement.device
        links = self._spec.links.items()
        self._samplers = {name: link.worker.sampler for name, link in links if link.worker.sampler}
        self.kernel = engine.jit(self._some_arrivals)

    def run(
        self, state: State, rounds: int | None, time: float | None, cuts: Cuts
    ) -> Iterator[Served]:
        plans = self.plans(state, rounds, time)
        upcoming = next(plans, None)
        while planned := upcoming:
            dense = self.dense(state, planned)
            for span in self.spans(planned, cuts):
                later, outcomes = self.kernel(dense, *self.arguments(planned, span))
                upcoming = upcoming if span.start else next(plans, None)  # while the kernel runs
                losses, is_finite = map(np.asarray, outcomes)
                if (bad := first_diverged(losses, is_finite)) is not None:
                    yield from self._last_sound(state, dense, planned, range(span.start, bad))
                    yield Served(state, planned.events[bad : bad + 1], losses[bad:], is_finite[bad])
                yield (served := self.served(state, later, planned, span, losses))
                state, dense = served.state, later

    def plans(self, state: State, rounds: int | None, time: float | None) -> Iterator[Planned]:
        if not isinstance(cache := self._engine.cache, SweepCache):
            yield from self._make_plans(state, rounds, time)
            return
        spec, made = self._spec, list[Planned]()
        draws = tuple(sampler.draw for sampler in self._samplers.values())
        links = [
            (link.senders, link.receivers, np.array(link.sizes).tobytes())
            for link in spec.links.values()
        ]
        key = (
            spec.schedule,
            spec.seed,
            draws,
            *spec.shapes,
            *links,
            state.ledger.arrivals,
            rounds,
            time,
        )
        for planned in cache.plans.get(key) or self._make_plans(state, rounds, time):
            if len(made) <= tuning.MAX_PLANS_SHARED:
                made.append(planned)
            yield planned
        if len(made) <= tuning.MAX_PLANS_SHARED:
            cache.plans = {key: made}

    def dense(self, state: State, planned: Planned) -> State:
        clients, needed = self._spec.schedule.num_clients, planned.segment.counts
        usual = [
            min(clients, 2 * self._length) + 2,
            *[min(clients, self._length) + 1] * len(needed),
        ]
        counts = [most * -(-count // most) for count, most in zip(needed, usual, strict=False)]
        dense = states.to_dense(self._spec, state, planned.segment, counts)
        return jax.device_put(dense, self._device)

    def spans(self, planned: Planned, cuts: Cuts) -> Iterator[range]:
        """They also end after the last round that is whole, and at the end."""
        events = planned.events
        whole = next((end for end in range(len(events), 0, -1) if events[end - 1].committed), 0)
        ends = sorted({0, *cuts(planned.now, events), whole, len(events)})
        return itertools.starmap(range, itertools.pairwise(ends))

    def arguments(self, planned: Planned, span: range) -> tuple[Any, ...]:
        """Those of the kernel, after the dense state."""
        bounds = np.array([span.start, len(span)], np.int32)
        return planned.rounds, bounds, self._engine.consts, self._examples

    def served(
        self, state: State, dense: State, planned: Planned, span: range, losses: Any
    ) -> Served:
        later = states.advanced(self._spec, state, dense, planned.segment, span)
        return Served(later, planned.events[span.start : span.stop], losses[span.start : span.stop])

    def _last_sound(
        self, state: State, dense: State, planned: Planned, span: range
    ) -> Iterator[Served]:
        """The state after the last whole round in that span, if there is one."""
        if ends := [place + 1 for place in span if planned.events[place].committed]:
            span = range(span.start, ends[-1])
            dense, (losses, _) = self.kernel(dense, *self.arguments(planned, span))
            yield self.served(state, dense, planned, span, np.asarray(losses))

    def _make_plans(
        self, state: State, rounds: int | None, time: float | None
    ) -> Iterator[Planned]:
        spec, first, now = self._spec, state.ledger.arrivals, state.ledger.now
        upcoming = events_until(spec.schedule, first, rounds, time)
        while events := list(itertools.islice(upcoming, self._length)):
            segment = segments.follow(spec, events, {}, flat=True)
            arrays = segments.as_arrays(spec, segment, first)
            for name, drawn in arrays.batches.items():
                more = self._samplers[name].steps.max() - drawn[1].shape[-1]
                padding = [(0, 0), (0, 0), (0, more), (0, 0)]
                arrays.batches[name] = np.pad(drawn[0], padding), np.pad(drawn[1], padding[:3])
            filled = jax.tree.map(lambda x: x.take(np.arange(self._length), 0, mode="clip"), arrays)
            yield Planned(segment, events, jax.device_put(filled, self._device), now)
            first, now = first + len(events), events[-1].commit_time or events[-1].time

    @functools.cached_property
    def _examples(self) -> Any:
        examples = {name: sampler.examples for name, sampler in self._samplers.items()}
        return jax.device_put(examples, self._device)

    def _some_arrivals(self, dense: State, rounds: Rounds, span: Any, *constants: Any) -> Any:
        schedule = self._spec.schedule
        layout = Layout(
            counts=range(1, schedule.buffer_size + 1),
            has_gaps=False,
            may_stay_open=schedule.buffer_size > 1
            or schedule.traits.rounds_vary
            or not schedule.traits.is_star,
            steps_vary=any(sampler.is_ragged for sampler in self._samplers.values()),
            is_masked=self._is_masked,
        )
        step = DenseStep(self._spec, layout, *constants)

        def turn(count: jax.Array, carry: Any) -> Any:
            index = span[0] + count
            dense, (losses, is_finite) = step(carry[0], loops.row(rounds, index))
            outcomes = losses[0], is_finite
            return dense, jax.tree.map(
                lambda rows, x: loops.put(rows, x, index), carry[1], outcomes
            )

        blank = np.zeros(self._length, np.float32), np.ones(self._length, bool)
        return loops.repeat(span[1], tuning.MASKED_ARRIVALS, turn, (dense, blank), self._is_masked)


def first_diverged(losses: np.ndarray, is_finite: np.ndarray) -> int | None:
    is_sound = ~np.isinf(losses) & is_finite
    return None if is_sound.all() else int(is_sound.argmin())
