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
        spec = _by_client(spec, up, down)
        return spec.plus(columns=[lambda ledger: _both_ways(*ledger.counts["bytes"][2:])])

    def columns(ledger: Ledger) -> Row:
        last = rounds.of(ledger).last
        return _both_ways(up * last.arrivals, down * last.jobs_started)

    return spec.plus(columns=[columns])


def in_a_tree(spec: Spec, up: Any, down: Any, size: int) -> Spec:
    """Each report to the cloud and each reply has that `size`."""

    def add(counts: tuple[int, ...], events: Sequence[Event]) -> tuple[int, ...]:
        """The numbers of those so far, and up to the last commit."""
        reports, replies, *of_rounds = counts
        for event in events:
            reports, replies = reports + (event.link == UP), replies + (event.link == DOWN)
            of_rounds = [reports, replies] if event.committed else of_rounds
        return reports, replies, *of_rounds

    def columns(ledger: Ledger) -> Row:
        (sent, received), (reports, replies) = (ledger.counts[k][2:] for k in ("bytes", "cloud"))
        links = {"bytes_clients": sent + received, "bytes_cloud": size * (reports + replies)}
        return _both_ways(sent + size * reports, received + size * replies) | links

    spec = _by_client(spec, up, down).plus(counters={"cloud": Counter((0, 0, 0, 0), add)})
    return spec.plus(columns=[columns])


def among_peers(spec: Spec, size: int) -> Spec:
    """Each model that is sent has that `size`. It is one peer's upload, and another's download."""

    def add(count: int, events: Sequence[Event]) -> int:
        swaps = sum(event.link == CLIENTS and event.client != event.receiver for event in events)
        return count + 2 * swaps + sum(event.link == HEAR for event in events)

    def columns(ledger: Ledger) -> Row:
        return _both_ways(sent := size * ledger.counts["models"], sent) | {"bytes_peers": sent}

    return spec.plus(counters={"models": Counter(0, add)}, columns=[columns])


def _both_ways(up: int, down: int) -> Row:
    return {"bytes_up": up, "bytes_down": down}


def _by_client(spec: Spec, up: Any, down: Any) -> Spec:
    """It counts the clients' `bytes` so far, and those up to the last commit."""
    up, down = (np.broadcast_to(x, spec.schedule.num_clients) for x in (up, down))

    def started(changes: Sequence[tuple[int, int]]) -> int:
        return sum(down.item(client) for client, version in changes if version != IDLE)

    def add(counts: tuple[int, ...], events: Sequence[Event]) -> tuple[int, ...]:
        sent, received, *of_rounds = counts
        for event in events:
            sent += up.item(event.client) if event.link == CLIENTS else 0
            received += started(event.before)
            of_rounds = [sent, received] if event.committed else of_rounds
            received += started(event.after)
        return sent, received, *of_rounds

    try:
        first = int(down[spec.schedule.initial_lookup() != IDLE].sum())
    except UnansweredError:
        raise errors.InputError(
            "With algorithm.widths, bytes cannot be counted for a policy that begins by asking."
        ) from None
    return spec.plus(counters={"bytes": Counter((0, first, 0, 0), add)})


def times(schedule: Schedule, up: Any, down: Any) -> np.ndarray | None:
    """Each client's for one job, if the schedule has bandwidths."""
    if not (schedule.traits.has_transfers and (clocks := clocks_of(schedule))):
        return None
    return up / rates(clocks, "upload") + down / rates(clocks, "download")
