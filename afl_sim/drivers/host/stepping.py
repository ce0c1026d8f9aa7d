"""The transition on a sparse state, which holds any number of nodes and versions of any size."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from afl_sim import core
from afl_sim.base.logs import EMPTY
from afl_sim.core import Job, Result, State
from afl_sim.drivers.divergence import Served, checked_losses
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host import regrouping
from afl_sim.drivers.host.executor import Executor
from afl_sim.drivers.host.lookahead import Lookahead
from afl_sim.timing import Event
from afl_sim.timing.events import Question
from afl_sim.timing.schedule import event_before

Probe = Callable[[Any, Question], Any]  # gives the losses that a policy asks for, in some state


def run(
    engine: Engine, executor: Executor, state: State, events: Iterator[Event], one_by_one: bool
) -> Iterator[Served]:
    """`serve` again and again, with the jobs trained ahead."""
    placed = enumerate(events, state.ledger.arrivals)
    if not (one_by_one or engine.spec.schedule.traits.is_star) and engine.kernels.worth_grouping:
        yield from _in_windows(engine, executor, state, placed)
        return
    ahead = Lookahead(engine, executor, placed)
    while arrivals := ahead.next_arrivals(state, 1 if one_by_one else sys.maxsize):
        yield (served := serve(engine, state, arrivals))
        state = served.state


def _in_windows(engine: Engine, executor: Executor, state: State, placed: Any) -> Iterator[Served]:
    pairs = ((x, regrouping.regrouped(engine.spec, x)) for x in regrouping.windows(placed))
    ours, theirs = itertools.tee(pairs)
    ahead = Lookahead(engine, executor, (each for _, ordered in theirs for each in ordered))
    for window, ordered in ours:
        parts, left, events = list[Served](), len(window), [event for _, event in window]
        while left:
            served = serve(engine, state, ahead.next_arrivals(state, left))
            parts.append(served._replace(state=None))
            state, left = served.state, left - len(served.events)
        dropped = [version for event in events for version in event.dropped]
        state = state.replace(versions=state.versions.without(dropped))
        order = np.argsort([place for place, _ in ordered]).tolist()
        messages = [message for part in parts for message in part.messages]
        yield Served(
            state, events, (), True, messages and [messages[i] for i in order], (parts, order)
        )


def serve(engine: Engine, state: State, arrivals: list[tuple[Event, Job, Result]]) -> Served:
    """For one link and receiver, and with no commit but after the last. It waits for no value."""
    events, jobs, results = map(list, zip(*arrivals, strict=True))
    last, link = events[-1], engine.spec.links[events[-1].link]
    senders = [state.nodes[link.senders].get(event.client) for event in events]
    receiver = state.nodes[link.receivers].get(last.receiver)
    changes, of_senders, losses = engine.receivers[last.link].add(receiver, senders, jobs, results)
    for event, of_sender in zip(events, of_senders, strict=False):
        state = state.changed(link.senders, event.client, of_sender)
    state = state.changed(link.receivers, last.receiver, changes)
    state, is_finite = _commit(engine, state, last, jobs[-1].packed_ids)
    if dropped := [version for event in events for version in event.dropped]:
        state = state.replace(versions=state.versions.without(dropped))
    asked = () if state.ledger.losses is None else results
    return Served(state, events, losses, is_finite, [r.message if r else {} for r in asked])


def settle(engine: Engine, before: State, served: Served, probe: Probe) -> tuple[Any, list[Event]]:
    """Waits for the losses, answers the policy, and counts. The events are then complete."""
    ledger, losses, events = before.ledger, checked_losses(served), served.events
    if ledger.losses is not None:
        for loss, message in zip(losses, served.messages, strict=True):
            further = [x for leaf in message.get("recorded", ()) for x in leaf.tolist()]
            ledger = ledger.replace(losses=(ledger.losses or EMPTY).plus([loss, *further]))
    state = served.state
    if events[-1].question:
        place = ledger.arrivals + len(events) - 1
        state, last = answer(engine, state.replace(ledger=ledger), events[-1], place, probe)
        ledger, events = state.ledger, [*events[:-1], last]
    ledger = core.counted(engine.spec, ledger, events)
    return type(state)(state.versions, state.nodes, ledger), events


def answer(engine: Engine, state: Any, event: Event, place: int, probe: Probe) -> tuple[Any, Event]:
    """Answers the policy's questions after the arrival at that place, and does as it says."""
    while question := event.question:
        if question.probes:
            losses = probe(state, question)
        else:
            losses = [(state.ledger.losses or EMPTY)[arrival] for arrival in question.subjects]
        answers, had_committed = state.ledger.answers.plus(losses), event.committed
        event = event_before(engine.spec.schedule.given(answers), place + 1)
        if event.committed and not had_committed:
            (ids,) = core.pack_ids(engine.spec, [event], place)
            state, is_finite = _commit(engine, state, event, ids)
            checked_losses(Served(state, [event], [], is_finite))
        versions = state.versions.without(event.dropped)
        state = state.replace(versions=versions, ledger=state.ledger.replace(answers=answers))
    return state, event


def _commit(engine: Engine, state: State, event: Event, ids: np.ndarray) -> tuple[State, Any]:
    if event.made is None:
        return state, True
    group = engine.spec.links[event.link].receivers
    receiver = state.nodes[group].get(event.receiver)
    changes, is_finite = engine.receivers[event.link].commit(receiver, ids)
    state = state.changed(group, event.receiver, changes)
    versions = state.versions.put(event.made, (receiver | changes)["model"])
    return type(state)(versions, state.nodes, state.ledger), is_finite
