"""`step` again and again, with jobs trained ahead and values read late.

Reading a value waits for the device, and the next step needs none. So a state is held back for
some arrivals, while its arrays are computed and evaluated, and is read on its way out.
"""

import collections
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from afl_sim.core.counts import Row
from afl_sim.core.evaluation import EvalBatch, Scores
from afl_sim.core.state import State, make_row
from afl_sim.core.step import StepInfo
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host import stepping
from afl_sim.drivers.host.executor import Executor
from afl_sim.drivers.host.lookahead import Lookahead
from afl_sim.timing import Event
from afl_sim.timing.schedule import stretch

Steps = Generator[tuple[State, Row | None], None, None]


class _Unread(NamedTuple):
    state: State
    events: list[Event]
    info: StepInfo
    batches: list[EvalBatch]  # none unless an evaluation is due
    scores: list[Future[Scores]]


def steps(
    engine: Engine, state: State, rounds: int | None, time: float | None, every_arrival: bool
) -> Steps:
    """The states up to those limits, each with its row if one is due. Closing stops all work."""
    limit, asked = 1 if every_arrival else engine.adder.capacity, True
    last_version = None if rounds is None else state.version + rounds
    with engine.executor() as executor:
        while asked:  # each pass looks ahead as far as the policy's next question
            left = None if last_version is None else last_version - state.version
            events = stretch(engine.parts.schedule.given(state.answers), state.arrivals, left, time)
            ahead, asked = Lookahead(executor, engine.parts.step, events, state.arrivals), False
            served = _served(engine, executor, ahead, state, limit)
            for later, row, event in _read(engine, executor, state, served):
                state, asked = later, bool(event.question)
                if asked:
                    state, whole = stepping.answer(engine, state, event, executor)
                    if whole.passes(time):
                        return
                    if not event.committed and _is_due(engine, state, whole):
                        row = make_row(state, engine.evaluate(state, executor))
                yield state, row


def _is_due(engine: Engine, state: State, last: Event) -> bool:
    return last.committed and engine.parts.evaluator.settings.is_due(state.version)


def _served(
    engine: Engine, executor: Executor, ahead: Lookahead, state: State, limit: int
) -> Iterator[_Unread]:
    while True:
        updates, events = ahead.next_arrivals(state, limit)
        if not events:
            return
        state, info = stepping.serve(engine, state, updates, events)
        due = _is_due(engine, state, events[-1])
        batches = engine.parts.evaluator.batches(state) if due else []
        scores = list(map(executor.evaluate, engine.scoring_calls(state, batches))) if due else []
        yield _Unread(state, events, info, batches, scores)


def _read(
    engine: Engine, executor: Executor, state: State, served: Iterator[_Unread]
) -> Iterator[tuple[State, Row | None, Event]]:
    queue: collections.deque[_Unread] = collections.deque()

    def release() -> tuple[State, Row | None, Event]:
        nonlocal state
        later, events, info, batches, futures = queue.popleft()
        state = stepping.read(engine, state, later, events, info)
        scores = [future.result() for future in futures]
        row = make_row(state, engine.combine(state, batches, scores)) if scores else None
        return state, row, events[-1]

    lag = executor.read_lag if engine.adder.may_lag else 0
    for newest in served:
        queue.append(newest)
        while queue and (behind := newest.state.arrivals - queue[0].state.arrivals) >= lag:
            if behind < executor.look_ahead and not all(f.done() for f in queue[0].scores):
                break
            yield release()
    while queue:
        yield release()
