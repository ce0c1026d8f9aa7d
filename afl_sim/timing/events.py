"""From what happens at a server to the events that a simulation steps through."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from afl_sim.base import errors
from afl_sim.base.logs import Log

IDLE = -1  # in place of a version: the client has no job

START, ARRIVE, DISCARD, COMMIT, LOSE, ASK, GO_ON, SET, CUT = range(9)
# Kind, time, client, and a detail or None: the steps that a job is started with, the time at which
# one that was held back had ended, or the question. GO_ON starts a job from the version of the
# client's last one, which ended no earlier than the last arrival. Its detail is (version, steps).
# SET gives a job that has just started its settings, and CUT a running one its lower steps.
Action = tuple[int, float, int, Any]
Assignment = tuple[int, int]  # client, version
OF_CLIENTS = "clients"  # the name of the link over which they send
_OPENING: tuple[Any, ...] = (0.0, IDLE, 0, 0, 0)
_ENDS = ARRIVE, DISCARD, LOSE
_NO_COMMIT: tuple[Any, ...] = (None, 0)


class UnansweredError(errors.InputError):
    def __str__(self) -> str:
        return (
            "The policy asks for losses, so this part of its schedule is known only after "
            "training. For the part that a state has passed, use sim.schedule.given(state.answers)."
        )


@dataclasses.dataclass(eq=False)
class Question:
    """A policy waits for a loss for each subject: a client if it probes, or else an entry."""

    subjects: list[int]
    probes: bool
    power: float = 1  # of the mean over a probed client's examples
    read: Any = np.asarray  # from those numbers to what the policy gets
    answer: np.ndarray | None = None
    node: tuple[str, int] = "server", 0  # whose model is probed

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
        round: the number of its round, counted from 1.
        live_versions: how many versions are held after it.
        dropped: the versions that nobody holds any more.
        link: the kind of message. In a star there are only those of "clients".
        receiver: its index in that link's group of receivers.
        source: the version that the job starts from. With several receivers, each counts its own
            commits in `start_version`, while versions are numbered over all of them.
        made: the version that the receiver makes after this arrival, or None.
        numbers: further ones that reach the job and its rule. All events have equally many.
        lookup: for afl_sim's own use. Only the opening has one, which precedes the first arrival.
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
    round: int = 1
    live_versions: int = 1
    dropped: tuple[int, ...] = ()
    link: str = OF_CLIENTS
    receiver: int = 0
    source: int = 0
    made: int | None = None
    numbers: tuple[float, ...] = ()
    lookup: np.ndarray | None = None

    def passes(self, time: float | None) -> bool:
        """Whether its arrival or its round lies after that `time`, which may be None."""
        return time is not None and (self.commit_time or self.time) > time


class Holders(dict[int, int]):
    """How many receivers and jobs hold each live version."""

    def __init__(self) -> None:
        self[0], self.released = 1, list[int]()

    def release(self, version: int) -> None:
        self[version] = count = self[version] - 1
        if not count:
            self.released.append(version)

    def purge(self) -> tuple[int, ...]:
        """Those that have been let go of since the last call, and not been taken up again."""
        dropped = []
        for version in self.released:
            if self.get(version) == 0:
                del self[version]
                dropped.append(version)
        self.released = []
        return tuple(dropped)


def fold(actions: Iterable[Action], num_clients: int) -> Iterator[Event]:
    """Groups a star's actions by arrival. An event is complete when the next arrival is seen.

    The first is the opening, which has no arrival. At each question, the event so far comes too.
    """
    held, jobs, steps = [IDLE] * num_clients, [0] * num_clients, dict[int, int]()
    version = discarded = lost = started = 0
    # The fields of the arrival so far. A record for each action would take most of the time.
    arrival, before, after = _OPENING, list[Assignment](), list[Assignment]()
    counts: tuple[Any, ...] = (0, 0, None, ())
    numbers = dict[int, Any]()
    commit, changes, holders, dropped = _NO_COMMIT, list[Assignment](), Holders(), tuple[int, ...]()

    def event(question: Question | None) -> Event:
        nonlocal dropped
        if holders.released:
            dropped += holders.purge()
        committed = commit is not _NO_COMMIT
        rest = (
            committed, counts[0], list(before) if question else before,
            list(after) if question else after, counts[1], counts[2], commit[0], commit[1],
            question, version + 1 - committed, len(holders), dropped, OF_CLIENTS, 0, arrival[3],
            version if committed else None, counts[3],
            np.array(held, np.int32) if arrival is _OPENING and not question else None,
        )  # fmt: skip
        return tuple.__new__(Event, arrival + rest)

    for kind, time, client, detail in actions:
        if kind == START:
            held[client], started = version, started + 1
            holders[version] += 1
            if detail:
                steps[client] = detail
            if changes and changes[-1] == (client, IDLE):
                changes.pop()
            if arrival is not _OPENING:
                changes.append((client, version))
        elif kind == COMMIT:
            holders.release(version)
            commit, version, changes = (time, started), version + 1, after
            holders[version] = 1
        elif kind in _ENDS:
            chosen_steps = steps.pop(client, None) if steps else None
            if kind == ARRIVE:
                yield event(None)
                arrival = time, client, jobs[client], held[client], version - held[client]
                given = tuple(numbers.pop(client, {}).values()) if numbers else ()
                counts, discarded, lost = (discarded, lost, chosen_steps, given), 0, 0
                commit, dropped, before, after = _NO_COMMIT, (), [], []
                changes = before
            else:
                discarded, lost = discarded + 1, lost + (kind == LOSE)
            holders.release(held[client])
            jobs[client] += 1
            held[client] = IDLE
            changes.append((client, IDLE))
        elif kind == ASK:
            yield event(detail)
        elif kind == GO_ON:
            (held[client], steps[client]), started = detail, started + 1
            holders[held[client]] += 1
            # The client never let go of that version.
            release = after if (client, IDLE) in after else before
            del release[-1 - release[::-1].index((client, IDLE))]
            changes.append((client, held[client]))
        else:
            (numbers if kind == SET else steps)[client] = detail
    yield event(None)
