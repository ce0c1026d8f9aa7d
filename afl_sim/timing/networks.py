"""Schedules with several receivers and kinds of message, such as a tree's or a graph's."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from afl_sim.base import errors
from afl_sim.timing.events import IDLE, OF_CLIENTS, Assignment, Event, Holders
from afl_sim.timing.schedule import Schedule, Traits

_SERVER = "server", 0
_MAX_ARRIVALS_OF_A_ROUND = 10_000  # for each client


class Start(NamedTuple):
    """A job begins. It holds its receiver's newest version or, with `from_sender`, its sender's.

    Attributes:
        link: a name among the spec's `links`.
        sender: an index in that link's group of senders.
        receiver: one in its group of receivers.
        from_sender: for a model that is pushed, and takes time to arrive.
    """

    link: str
    sender: int
    receiver: int = 0
    from_sender: bool = False


class Arrive(NamedTuple):
    """The job with that `link`, `sender` and `receiver` arrives. Without a `Start`, it begins now.

    Attributes:
        time: no earlier than the arrival before.
        commit: whether the receiver then makes a version. A commit of the server ends a round.
    """

    time: float
    link: str
    sender: int
    receiver: int = 0
    commit: bool = False


def network(spec: Any, play: Callable[[], Iterable[Start | Arrive]]) -> Any:
    """The `spec` with another schedule, which may use all of its links.

    Args:
        spec: from an extension. It must have its links by now.
        play: a generator function of `Start`s and `Arrive`s. It is run from its start whenever
            the schedule is played, so it must keep its state in local variables.
    """
    star = spec.schedule
    traits = Traits(rounds_vary=star.traits.rounds_vary, is_star=False)

    def events(actions: Iterable[Any], num_clients: int) -> Iterator[Event]:
        return _fold(actions, num_clients, spec)

    facts = star.num_clients, star.buffer_size, star.names, "the network's play has ended"
    return spec.replace(schedule=Schedule(lambda _: play(), *facts, traits, fold=events))


def _fold(actions: Iterable[Any], num_clients: int, spec: Any) -> Iterator[Event]:
    # Version 0 stays, as the first of any node that has yet to commit.
    holders, lookup = Holders(), np.full(num_clients, IDLE, np.int32)
    newest, commits, jobs = dict[Any, int](), collections.Counter[Any](), collections.Counter[Any]()
    running: dict[tuple[str, int, int], tuple[int, int]] = {}  # the version, and those commits
    event, replies = Event(0.0, IDLE, 0, 0, 0, False, 0, [], [], lookup=lookup), list[Assignment]()
    made = started = in_round = 0
    buffered = collections.Counter[Any]()
    for action in actions:
        link = _checked(action, spec, num_clients, event.time)
        key = name, index, to = action.link, int(action.sender), int(action.receiver)
        sender, receiver = (link.senders, index), (link.receivers, to)
        if isinstance(action, Start) or key not in running:
            if key in running:
                raise errors.InputError(f"The network has {action}, but that job is running.")
            source = newest.get(sender if getattr(action, "from_sender", False) else receiver, 0)
            holders[source] += 1
            running[key], started = (source, commits[receiver]), started + (name == OF_CLIENTS)
            replies += [(index, source)] * (name == OF_CLIENTS)
        if isinstance(action, Start):
            continue
        yield _completed(event, replies, holders)
        (source, start), replies, time = running.pop(key), [], float(action.time)
        ends, made = bool(action.commit) and receiver == _SERVER, made + bool(action.commit)
        arrival = time, index, jobs[name, index], start, commits[receiver] - start, ends, 0
        event = Event(
            *arrival, [(index, IDLE)] * (name == OF_CLIENTS), [], link=name, receiver=to,
            source=source, made=made if action.commit else None, round=commits[_SERVER] + 1,
            commit_time=time if ends else None, jobs_started=started,
        )  # fmt: skip
        jobs[name, index] += 1
        buffered[name, to], in_round = buffered[name, to] + 1, 0 if ends else in_round + 1
        _check_round(action, link.rule.arrivals, buffered[name, to], in_round / num_clients)
        holders.release(source)
        if action.commit:
            del buffered[name, to]
            if receiver in newest:
                holders.release(newest[receiver])
            holders[made], newest[receiver], commits[receiver] = 1, made, commits[receiver] + 1
    yield _completed(event, replies, holders)


def _completed(event: Event, replies: list[Assignment], holders: Holders) -> Event:
    if event.lookup is not None:
        event.lookup[[client for client, _ in replies]] = 0
    dropped = holders.purge()
    return event._replace(after=replies, dropped=dropped, live_versions=len(holders))


def _check_round(action: Arrive, allowed: range | None, buffered: int, length: float) -> None:
    if allowed and (buffered > allowed[-1] or (action.commit and buffered not in allowed)):
        raise errors.InputError(
            f"The network has {action} as arrival {buffered} of a round, but the rule is made for "
            f"{allowed[-1]}. Set schedule.buffer_size or, if any will do, the rule's arrivals=None."
        )
    if length > _MAX_ARRIVALS_OF_A_ROUND:
        raise errors.InputError("The network ends no round: that takes a commit of the server.")


def _checked(action: Any, spec: Any, num_clients: int, now: float) -> Any:
    if not isinstance(action, Start | Arrive):
        raise errors.InputError(f"The network yields {action!r:.60}, and no Start or Arrive.")
    link, problem = spec.links.get(action.link), ""
    if link is None:
        problem = f"its links are {', '.join(spec.links)}"
    elif "model" not in spec.shapes.get(link.receivers, ()) or link.senders not in spec.shapes:
        problem = f"it needs the groups {link.senders} and, with a model, {link.receivers}"
    elif not getattr(action, "time", now) >= now:
        problem = f"the time is {now:g} by then"
    else:
        counts = {_SERVER[0]: 1, OF_CLIENTS: num_clients}
        for group, index in ((link.senders, action.sender), (link.receivers, action.receiver)):
            if not errors.whole(0, counts.get(group, 2**31) - 1).test(index):
                problem = f"the group {group} has no node {index!r}"
    if problem:
        raise errors.InputError(f"The network has {action}, but {problem}.")
    return link
