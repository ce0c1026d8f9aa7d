"""The step on a sparse state, which holds any number of clients and versions of any size."""

import jax
import numpy as np

from afl_sim.aggregators.protocol import RoundSize, Update
from afl_sim.base.logs import EMPTY
from afl_sim.clients.job import Job
from afl_sim.core import asm, divergence
from afl_sim.core.state import Buffer, State, current, has_client_states, of_client
from afl_sim.core.step import Step, StepInfo, arrival_ids
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host.executor import Executor
from afl_sim.timing import Event
from afl_sim.timing.schedule import event_before


def fetch(step: Step, state: State, event: Event) -> Job:
    """An arrival's job, from any state that holds its start version."""
    ids = np.array(step.training.ids(step.seed, event), np.uint32)
    start = asm.snapshots(state.asm)[event.start_version]
    return step.job(start, of_client(state, event.client), ids)


def serve(
    engine: Engine, state: State, updates: list[Update], events: list[Event]
) -> tuple[State, StepInfo]:
    """The server block, for consecutive arrivals of one round. It waits for no value."""
    arrived, ids = [event.client for event in events], arrival_ids(engine.parts.step, events)
    clients = [of_client(state, client) for client in arrived]
    buffer, clients, losses = engine.adder.add(
        Buffer(state.aggregator, state.tally), clients, updates, ids
    )
    stored = zip(arrived, clients, strict=False) if has_client_states(state) else ()
    state = state.replace(
        arrivals=state.arrivals + len(events),
        time=events[-1].time,
        asm=asm.assign(state.asm, [change for event in events for change in event.before]),
        aggregator=buffer.aggregator,
        tally=buffer.tally,
        clients=state.clients.update(stored),
        counts=state.counts.plus(events),
    )
    state, is_finite = _commit(engine, state, events[-1]) if events[-1].committed else (state, True)
    return state, StepInfo(losses, is_finite)


def read(engine: Engine, before: State, state: State, events: list[Event], info: StepInfo) -> State:
    """Waits for `info`, and raises at a divergence. The host's own records follow from `before`."""
    losses = np.asarray(info.losses)[: len(events)].tolist()
    if not engine.parts.step.skip_nonfinite:
        divergence.check(events, StepInfo(losses, info.is_finite))
    if before.losses is not None:
        state = state.replace(losses=before.losses.plus(losses))
    if before.account is not state.account:
        state = state.replace(account=before.account)
    return engine.parts.accounted(state) if state.version > before.version else state


def answer(
    engine: Engine, state: State, event: Event, executor: Executor | None = None
) -> tuple[State, Event]:
    """Answers the policy's questions and does what it then says, up to the next arrival."""
    while question := event.question:
        if question.probes:
            losses = engine.probe(state, question.subjects, executor, question.power)
        else:
            losses = [(state.losses or EMPTY)[arrival] for arrival in question.subjects]
        answers, had_committed = state.answers.plus(losses), event.committed
        event = event_before(engine.parts.schedule.given(answers), state.arrivals)
        # Replies that were made before the question are made again, which changes nothing.
        replies = event.after if had_committed else event.before
        state = state.replace(answers=answers, asm=asm.assign(state.asm, replies))
        if event.committed and not had_committed:
            later, is_finite = _commit(engine, state, event)
            state = read(engine, state, later, [event], StepInfo([], is_finite))
    return state, event


def _commit(engine: Engine, state: State, last: Event) -> tuple[State, jax.Array]:
    step, buffer = engine.parts.step, Buffer(state.aggregator, state.tally)
    size, arrivals = None, state.counts.open_round.arrivals
    if step.is_sized(state.aggregator):
        size = RoundSize(int(state.tally.accepted) if step.skip_nonfinite else arrivals)
    ids = np.array([step.seed, state.version], np.uint32)
    (aggregator, tally), snapshot, is_finite = engine.commit(buffer, current(state), ids, size)
    history = asm.assign(asm.archive(state.asm, snapshot), last.after)
    counts = state.counts.committed(last, state.arrivals, len(asm.snapshots(history)))
    return state.replace(asm=history, aggregator=aggregator, tally=tally, counts=counts), is_finite
