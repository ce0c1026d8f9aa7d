"""The bytes that jobs send and receive, and the time that this takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.core import CLIENTS, Counter, Ledger, Row, Spec
from afl_sim.features import rounds
from afl_sim.timing.clocks import rates
from afl_sim.timing.events import IDLE, Event, UnansweredError
from afl_sim.timing.gossip import HEAR
from afl_sim.timing.schedule import Schedule, clocks_of
from afl_sim.timing.trees import DOWN, UP


def counting(spec: Spec, up: Any, down: Any) -> Spec:
    """`up` and `down` are one job's, or arrays with each client's."""
    if np.ndim(up):
        return _by_event(spec, up, down, lambda event: (0, 0), _of_star)

    def columns(ledger: Ledger) -> Row:
        last = rounds.of(ledger).last
        return _of_star(up * last.arrivals, down * last.jobs_started)

    return spec.plus(columns=[columns])


def in_a_tree(spec: Spec, up: Any, down: Any, size: int) -> Spec:
    """Each report to the cloud and each reply has that `size`."""

    def columns(up: int, down: int, reports: int, replies: int) -> Row:
        links = {"bytes_clients": up + down, "bytes_cloud": reports + replies}
        return _of_star(up + reports, down + replies) | links

    sizes = {UP: (size, 0), DOWN: (0, size)}
    return _by_event(spec, up, down, lambda event: sizes.get(event.link, (0, 0)), columns)


def among_peers(spec: Spec, size: int) -> Spec:
    """Each model that is sent has that `size`. It is one peer's upload, and another's download."""

    def further(event: Event) -> tuple[int, int]:
        swaps = event.link == CLIENTS and event.client != event.receiver
        return size * (2 * swaps + (event.link == HEAR)), 0

    def columns(up: int, down: int, sent: int, _: int) -> Row:
        return _of_star(sent, sent) | {"bytes_peers": sent}

    return _by_event(spec, 0, 0, further, columns)


def _of_star(up: int, down: int, *_: int) -> Row:
    return {"bytes_up": up, "bytes_down": down}


def _by_event(spec: Spec, up: Any, down: Any, further: Any, columns: Any) -> Spec:
    """It counts the bytes so far, and those up to the last commit.

    Args:
        further: `event -> two more numbers of bytes`, beside those of the clients' jobs.
        columns: from those four sums.
    """
    up, down = (np.broadcast_to(x, spec.schedule.num_clients) for x in (up, down))

    def started(changes: Sequence[tuple[int, int]]) -> int:
        return sum(down.item(client) for client, version in changes if version != IDLE)

    def add(counts: tuple[int, ...], events: Sequence[Event]) -> tuple[int, ...]:
        sent, received, first, second, *of_rounds = counts
        for event in events:
            sent += up.item(event.client) if event.link == CLIENTS else 0
            more, received = further(event), received + started(event.before)
            first, second = first + more[0], second + more[1]
            of_rounds = [sent, received, first, second] if event.committed else of_rounds
            received += started(event.after)
        return sent, received, first, second, *of_rounds

    try:
        opening = int(down[spec.schedule.initial_lookup() != IDLE].sum())
    except UnansweredError:
        raise errors.InputError(
            "With algorithm.widths, bytes cannot be counted for a policy that begins by asking."
        ) from None
    spec = spec.plus(counters={"bytes": Counter((0, opening, *[0] * 6), add)})
    return spec.plus(columns=[lambda ledger: columns(*ledger.counts["bytes"][4:])])


def times(schedule: Schedule, up: Any, down: Any) -> np.ndarray | None:
    """Each client's for one job, if the schedule has bandwidths."""
    if not (schedule.traits.has_transfers and (clocks := clocks_of(schedule))):
        return None
    return up / rates(clocks, "upload") + down / rates(clocks, "download")
