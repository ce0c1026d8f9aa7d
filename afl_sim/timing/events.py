"""From what happens at a server to the events that a simulation steps through."""

import dataclasses
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from afl_sim.base import errors
from afl_sim.base.logs import Log

IDLE = -1  # in place of a version: the client has no job

START, ARRIVE, DISCARD, COMMIT, LOSE, ASK, GO_ON = range(7)
# Kind, time, client, and a detail or None: the steps that a job is started with, the time at which
# one that was held back had ended, or the question. GO_ON starts a job from the version of the
# client's last one, which ended no earlier than the last arrival. Its detail is (version, steps).
Action = tuple[int, float, int, Any]
Assignment = tuple[int, int]  # client, version
_OPENING: tuple[Any, ...] = (0.0, IDLE, 0, 0, 0)
_NO_COMMIT: tuple[Any, ...] = (None, 0)


class UnansweredError(errors.InputError):
    def __str__(self) -> str:
        return (
            "The policy asks for losses, so this part of its schedule is known only after "
            "training. For the part that a state has passed, use sim.schedule.given(state.answers)."
        )


@dataclasses.dataclass(eq=False)
class Question:
    """A policy waits for a loss for each subject: a client if it probes, or else an arrival."""

    subjects: list[int]
    probes: bool
    power: float = 1  # of the mean over a probed client's examples
    answer: np.ndarray | None = None

    def hear(self, answers: Log, heard: int) -> int:
        """Takes its answer from those after the first `heard`. Gives the new number heard."""
        end = heard + len(self.subjects)
        if end > len(answers):
            raise UnansweredError
        self.answer = np.array([answers[index] for index in range(heard, end)])
        return end


class Event(NamedTuple):
    """One arrival, and what follows from it until the next.

    Attributes:
        time: when the server takes the update.
        client: who sent it.
        job: how many jobs that client had before this one, discarded ones included.
        start_version: the version that the job started from.
        staleness: the server's version minus `start_version`.
        committed: whether this is the last arrival of its round.
        discarded: how many jobs were discarded or lost since the arrival before.
        before: changes to the ASM's lookup that precede the global update, if there is one.
        after: those that follow it.
        lost: how many of `discarded` dropped out.
        steps: the job's local steps, if a policy chose them.
        commit_time: of the global update, if any. A deadline can make it later than `time`.
        jobs_started: how many jobs had been started by that update.
        question: what the policy asks next. The event says what follows only up to there.
        lookup: for afl_sim's own use. Only the opening has one, which precedes the first arrival.
        is_attack: whether its client is an attacker.
    """

    time: float
    client: int
    job: int
    start_version: int
    staleness: int
    committed: bool
    discarded: int
    before: list[Assignment]
    after: list[Assignment]
    lost: int = 0
    steps: int | None = None
    commit_time: float | None = None
    jobs_started: int = 0
    question: Question | None = None
    lookup: np.ndarray | None = None
    is_attack: bool = False

    @property
    def round(self) -> int:
        """The number of its round, counted from 1."""
        return self.start_version + self.staleness + 1

    def passes(self, time: float | None) -> bool:
        """Whether its arrival or its round lies after that `time`, which may be None."""
        return time is not None and (self.commit_time or self.time) > time


class Totals(NamedTuple):
    """Over all arrivals so far."""

    staleness_sum: int = 0
    staleness_max: int = 0
    discarded: int = 0
    lost: int = 0
    jobs_started: int = 0  # by the last commit
    attacks: int = 0

    def plus(self, events: Iterable[Event]) -> "Totals":
        total, most, discarded, lost, started, attacks = self
        for event in events:
            total, most = total + event.staleness, max(most, event.staleness)
            discarded, lost = discarded + event.discarded, lost + event.lost
            attacks += event.is_attack
        return Totals(total, most, discarded, lost, started, attacks)


def fold(
    actions: Iterable[Action], num_clients: int, attackers: Container[int] = ()
) -> Iterator[Event]:
    """Groups actions by arrival. An event is complete when the next arrival is seen.

    The first is the opening, which has no arrival. At each question, the event so far comes too.
    """
    held, jobs, steps = [IDLE] * num_clients, [0] * num_clients, dict[int, int]()
    version = discarded = lost = started = 0
    # The fields of the arrival so far. A record for each action would take most of the time.
    arrival, before, after = _OPENING, list[Assignment](), list[Assignment]()
    counts: tuple[Any, ...] = (0, 0, None)
    commit, changes = _NO_COMMIT, list[Assignment]()

    def event(question: Question | None) -> Event:
        lookup = np.array(held, np.int32) if arrival is _OPENING and not question else None
        lists = (list(before), list(after)) if question else (before, after)
        first = *arrival, commit is not _NO_COMMIT, counts[0], *lists
        last = *counts[1:], *commit, question, lookup, arrival[1] in attackers
        return tuple.__new__(Event, first + last)

    for kind, time, client, detail in actions:
        if kind == START:
            held[client], started = version, started + 1
            if detail:
                steps[client] = detail
            if changes and changes[-1] == (client, IDLE):
                changes.pop()
            if arrival is not _OPENING:
                changes.append((client, version))
        elif kind == COMMIT:
            commit, version, changes = (time, started), version + 1, after
        elif kind == ASK:
            yield event(detail)
        elif kind == GO_ON:
            (held[client], steps[client]), started = detail, started + 1
            # The client never let go of that version, so it must not be purged.
            release = after if (client, IDLE) in after else before
            del release[-1 - release[::-1].index((client, IDLE))]
            changes.append((client, held[client]))
        else:
            own_steps = steps.pop(client, None)
            if kind == ARRIVE:
                yield event(None)
                arrival = time, client, jobs[client], held[client], version - held[client]
                counts, commit = (discarded, lost, own_steps), _NO_COMMIT
                before, after = [], []
                changes = before
            discarded, lost = (0, 0) if kind == ARRIVE else (discarded + 1, lost + (kind == LOSE))
            jobs[client] += 1
            held[client] = IDLE
            changes.append((client, IDLE))
    yield event(None)
