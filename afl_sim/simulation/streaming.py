"""From what a driver serves to the states and rows of a run.

Reading a value waits for the device, and the next arrival needs none. So a state is held back for
some arrivals, while its arrays are computed and evaluated, and is read on its way out.
"""

import collections
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from afl_sim.core import CLIENTS, Row
from afl_sim.drivers.divergence import Served
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host import stepping
from afl_sim.drivers.host.executor import Executor
from afl_sim.drivers.scan.loop import Limits, Loop
from afl_sim.evaluation.evaluator import Evaluator, Started
from afl_sim.simulation.state import State
from afl_sim.timing import Event
from afl_sim.timing.schedule import events_until

Steps = Generator[tuple[State, Row | None], None, None]
# A driver goes from a state up to the limits, or to a policy's next question.
Driver = Callable[[State, Limits, Any], Iterable[tuple[Served, Started | None]]]


def _steps(
    engine: Engine,
    evaluator: Evaluator,
    driver: Driver,
    state: State,
    limits: Limits,
    executor: Any,
) -> Steps:
    """Each state comes with its row if one is due, and once more for each row on a grid of time."""
    (rounds, time), cadence, asked = limits, evaluator.cadence, True
    last_version = None if rounds is None else state.version + rounds
    probe = functools.partial(evaluator.probe, executor=executor)

    def on_grid(state: State, moments: list[Row]) -> Steps:
        row = evaluator.row(state, evaluator.start(state, executor)) if moments else {}
        yield from ((state, row | moment) for moment in moments)

    while asked:
        left, asked = None if last_version is None else last_version - state.version, False
        for served, started in driver(state, (left, time), executor):
            later, events = stepping.settle(engine, state, served, probe)
            if events[-1].passes(time):  # which only the policy's answer could show
                asked = False
                break
            due = cadence.due(state.ledger.now, events)
            yield from on_grid(state, [moment for place, moment in due if not place])
            state, asked, row = later, bool(served.events[-1].question), None
            if due and due[-1][0]:
                row = evaluator.row(state, started or evaluator.start(state, executor))
            yield state, row
    if time is not None and state.version != last_version:
        yield from on_grid(state, cadence.due_at_end(engine.spec.schedule, state.ledger, time))


def from_host(
    engine: Engine, evaluator: Evaluator, state: State, limits: Limits, every_arrival: bool
) -> Steps:
    """Closing it stops all work."""

    def driver(state: State, limits: Limits, executor: Executor) -> Iterator[Any]:
        events = events_until(engine.spec.schedule.given(state.answers), state.arrivals, *limits)
        one_by_one = every_arrival or bool(evaluator.cadence.interval)
        lag = executor.read_lag if engine.receivers[CLIENTS].may_lag else 0
        queue, held = collections.deque[tuple[Served, Started | None]](), 0
        for served in stepping.run(engine, executor, state, events, one_by_one):
            last = served.events[-1]
            is_due = any(place for place, _ in evaluator.cadence.due(last.time, [last]))
            queue.append((served, evaluator.start(served.state, executor) if is_due else None))
            held += len(served.events)
            while queue and (behind := held - len(queue[0][0].events)) >= lag:
                futures = queue[0][1].futures if queue[0][1] else ()
                if behind < executor.look_ahead and not all(f.done() for f in futures):
                    break
                held = behind
                yield queue.popleft()
        yield from queue

    with engine.executor() as executor:
        yield from _steps(engine, evaluator, driver, state, limits, executor)


def from_loop(
    engine: Engine,
    evaluator: Evaluator,
    loop: Loop,
    state: State,
    limits: Limits,
    every_round: bool,
) -> Steps:
    def cuts(now: float, events: list[Event]) -> list[int]:
        ends = [place for place, event in enumerate(events, 1) if every_round and event.committed]
        return [*ends, *(place for place, _ in evaluator.cadence.due(now, events))]

    def driver(state: State, limits: Limits, executor: None) -> Iterator[Any]:
        return ((served, None) for served in loop.run(state, limits, cuts))

    return _steps(engine, evaluator, driver, state, limits, None)
