"""`step` again and again, with jobs trained ahead and values read late.

Reading a value waits for the device, and the next step needs none. So a state is held back for
some arrivals, while its arrays are computed and evaluated, and is settled on its way out.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from afl_sim.aggregators import Update
from afl_sim.core.evaluation import Portion, Scores
from afl_sim.core.receipts import Receipt, settle
from afl_sim.core.state import Row, State, make_row
from afl_sim.execution.engine import Engine
from afl_sim.execution.executor import Executor
from afl_sim.execution.lookahead import Lookahead
from afl_sim.timing import Event
from afl_sim.timing.schedule import stretch

ServerBlock = Callable[[State, list[Update], list[Event]], tuple[State, Receipt]]
Answering = Callable[[State, Event, Executor], tuple[State, Event]]
Steps = Iterator[tuple[State, Row | None]]


class _Unsettled(NamedTuple):
    state: State
    receipt: Receipt
    portions: list[Portion]  # none unless an evaluation is due
    scores: list[Future[Scores]]


@contextlib.contextmanager
def run_ahead(
    engine: Engine,
    blocks: tuple[ServerBlock, Answering],
    state: State,
    rounds: int | None,
    time: float | None,
    every_arrival: bool,
) -> Iterator[Steps]:
    """The states up to those limits, each with its row if one is due. Leaving stops all work."""
    serve, answer = blocks
    limit = 1 if every_arrival else engine.adds_in_a_group or 1
    last_version = None if rounds is None else state.version + rounds

    def passes(executor: Executor, state: State) -> Steps:
        """Each pass looks ahead as far as the policy's next question."""
        asked = True
        while asked:
            left = None if last_version is None else last_version - state.version
            events = stretch(engine.parts.schedule.given(state.answers), state.arrivals, left, time)
            ahead, asked = Lookahead(executor, engine.parts.jobs, events, state.arrivals), False
            served = _served(engine, executor, ahead, serve, state, limit)
            for later, row, event in _settled(engine, executor, state, served):
                state, asked = later, bool(event.question)
                if asked:
                    state, whole = answer(state, event, executor)
                    if whole.passes(time):
                        return
                    if not event.committed and _is_due(engine, state, whole):
                        row = make_row(state, engine.evaluate(state, executor))
                yield state, row

    with engine.executor() as executor:
        yield passes(executor, state)


def _is_due(engine: Engine, state: State, last: Event) -> bool:
    return last.committed and state.version % engine.parts.eval_every == 0


def _served(
    engine: Engine,
    executor: Executor,
    ahead: Lookahead,
    serve: ServerBlock,
    state: State,
    limit: int,
) -> Iterator[_Unsettled]:
    while True:
        updates, events = ahead.next_arrivals(state, limit)
        if not events:
            return
        state, receipt = serve(state, updates, events)
        due = _is_due(engine, state, events[-1])
        portions = engine.parts.evaluator.portions(state) if due else []
        scores = list(map(executor.evaluate, engine.scoring_calls(state, portions))) if due else []
        yield _Unsettled(state, receipt, portions, scores)


def _settled(
    engine: Engine, executor: Executor, state: State, served: Iterator[_Unsettled]
) -> Iterator[tuple[State, Row | None, Event]]:
    queue: collections.deque[_Unsettled] = collections.deque()
    read_lag = executor.read_lag if engine.adds_in_a_group else 0  # single adds have read already

    def release() -> tuple[State, Row | None, Event]:
        nonlocal state
        later, receipt, portions, futures = queue.popleft()
        state = settle(state, later, receipt, engine.parts)
        scores = [future.result() for future in futures]
        row = make_row(state, engine.combine(state, portions, scores)) if scores else None
        return state, row, receipt.events[-1]

    for newest in served:
        queue.append(newest)
        while queue and (behind := newest.state.arrivals - queue[0].state.arrivals) >= read_lag:
            if behind < executor.look_ahead and not all(f.done() for f in queue[0].scores):
                break
            yield release()
    while queue:
        yield release()
