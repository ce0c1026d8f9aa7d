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

ServerBlock = Callable[[State, list[Update], list[Event]], tuple[State, Receipt]]
Steps = Iterator[tuple[State, Row | None]]


class _Unsettled(NamedTuple):
    state: State
    receipt: Receipt
    portions: list[Portion]  # none unless an evaluation is due
    scores: list[Future[Scores]]


@contextlib.contextmanager
def run_ahead(
    engine: Engine, serve: ServerBlock, state: State, events: Iterator[Event], every_arrival: bool
) -> Iterator[Steps]:
    """The states after those events, each with its row if one is due. Leaving stops all work."""
    with engine.executor() as executor:
        ahead = Lookahead(executor, engine.parts.jobs, events, state.arrivals)
        limit = 1 if every_arrival else engine.adds_in_a_group or 1
        served = _served(engine, executor, ahead, serve, state, limit)
        yield _settled(engine, executor, state, served)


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
        due = events[-1].committed and state.version % engine.parts.eval_every == 0
        portions = engine.parts.evaluator.portions(state) if due else []
        scores = list(map(executor.evaluate, engine.scoring_calls(state, portions))) if due else []
        yield _Unsettled(state, receipt, portions, scores)


def _settled(
    engine: Engine, executor: Executor, state: State, served: Iterator[_Unsettled]
) -> Steps:
    queue: collections.deque[_Unsettled] = collections.deque()
    read_lag = executor.read_lag if engine.adds_in_a_group else 0  # single adds have read already

    def release() -> tuple[State, Row | None]:
        nonlocal state
        later, receipt, portions, futures = queue.popleft()
        state = settle(state, later, receipt, engine.parts.server.skip_nonfinite)
        scores = [future.result() for future in futures]
        return state, make_row(state, engine.combine(state, portions, scores)) if scores else None

    for newest in served:
        queue.append(newest)
        while queue and (behind := newest.state.arrivals - queue[0].state.arrivals) >= read_lag:
            if behind < executor.look_ahead and not all(f.done() for f in queue[0].scores):
                break
            yield release()
    while queue:
        yield release()
