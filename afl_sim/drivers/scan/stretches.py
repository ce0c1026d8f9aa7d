"""A stretch of the schedule as arrays, with a slot for each version and client that it needs."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from afl_sim.clients.job import JobIds
from afl_sim.core import asm
from afl_sim.core.asm import ASM
from afl_sim.core.parts import Parts
from afl_sim.core.step import ArrivalIds, arrival_ids
from afl_sim.timing import Event
from afl_sim.timing.events import IDLE, Assignment


class Rounds(NamedTuple):
    """A row for each round, or piece of one. Those of arrivals have the same places in each row."""

    job_ids: Any
    arrival_ids: Any
    index: Any  # of each arrival, or -1 for a place that is not used
    start_slot: Any
    client_slot: Any  # slot 0 is that of all clients who have not arrived
    examples: Any  # each local step's batch, as indices
    counts: Any  # how many of those count; 0 for a step that is left out
    commit_ids: Any  # the seed, and the version that the round starts with
    current_slot: Any  # of that version
    size: Any  # its number of arrivals, or 0 if it stays open


@dataclasses.dataclass(frozen=True, eq=False)
class Stretch:
    """What stays on the host.

    Attributes:
        events: the arrivals of each row.
        loaded: the earlier versions that jobs start from, in the order of their slots.
        slots: of those and of each new version. A slot is used again when its version is dropped.
        clients: each one's slot.
        live_versions: after each row.
        history: at the end, without the arrays of new versions.
    """

    events: list[list[Event]]
    loaded: list[int]
    slots: dict[int, int]
    clients: dict[int, int]
    live_versions: list[int]
    history: ASM


def follow(
    history: ASM, events: list[Event], clients: Iterable[int] = (), flat: bool = False
) -> Stretch:
    """`clients` get slots although they may not arrive. If `flat`, each arrival has its own row."""
    version, holders, held = history.version, dict(asm.holders(history)), dict[int, int]()
    loaded = sorted({version, *(e.start_version for e in events if e.start_version < version)})
    slots, free = {own: slot for slot, own in enumerate(loaded)}, list[int]()
    unused = itertools.count(len(loaded))

    def release(old: int) -> None:
        holders[old] -= 1
        if not holders[old]:
            del holders[old]
            if old in slots:
                free.append(slots[old])

    def assign(assignments: list[Assignment]) -> None:
        for client, new in assignments:
            old = held[client] if client in held else asm.held_version(history, client)
            held[client] = new
            if new != IDLE:
                holders[new] += 1
            if old != IDLE:
                release(old)

    rows, row, live_versions = [], list[Event](), []
    for event in events:
        row.append(event)
        assign(event.before)
        if event.committed:
            release(version)
            version += 1
            holders[version], slots[version] = 1, free.pop() if free else next(unused)
            assign(event.after)
        if flat or event.committed or event is events[-1]:
            rows.append(row)
            live_versions.append(len(holders))
            row = []
    seen = dict.fromkeys([*clients, *(event.client for event in events)])
    places = {client: slot for slot, client in enumerate(seen, 1)}
    new: Any = dict.fromkeys(own for own in (version, *held.values()) if own > history.version)
    return Stretch(
        rows, loaded, slots, places, live_versions, asm.jump(history, version, held, new)
    )


def as_arrays(parts: Parts, stretch: Stretch, first: int, buffered: int, steps: int = 0) -> Rounds:
    """`first` is the first arrival's index, and `buffered` counts those before it in its round.

    Jobs are filled up to the longest, or to `steps`.
    """
    events, training = list(itertools.chain(*stretch.events)), parts.training
    job_ids = np.array([training.ids(parts.step.seed, event) for event in events], np.uint32)
    own = JobIds(*job_ids.T)
    of_arrivals = (
        job_ids,
        arrival_ids(parts.step, events),
        first + np.arange(len(events), dtype=np.int32),
        np.array([stretch.slots[version] for version in own.version.tolist()], np.int32),
        np.array([stretch.clients[client] for client in own.client.tolist()], np.int32),
        *training.plan_many(job_ids, steps),
    )
    # A place that is not used repeats its round's last arrival, so that all stays finite.
    lengths = np.array(list(map(len, stretch.events)))
    places, ends = np.arange(lengths.max()), np.cumsum(lengths)
    firsts = ends - lengths
    rows = firsts[:, None] + np.minimum(places, lengths[:, None] - 1)
    job_ids, ids, index, starts, clients, examples, counts = (own[rows] for own in of_arrivals)
    versions, sizes = ArrivalIds(*ids[:, 0].T).version, np.zeros(len(lengths), np.int32)
    commits = np.array([row[-1].committed for row in stretch.events])
    sizes[commits] = np.diff(ends[commits], prepend=-buffered)
    return Rounds(
        job_ids,
        ids,
        np.where(places < lengths[:, None], index, np.int32(-1)),
        starts,
        clients,
        examples,
        counts,
        np.stack([own.seed[firsts], versions], axis=1).astype(np.uint32),
        np.array([stretch.slots[own] for own in versions.tolist()], np.int32),
        sizes,
    )


def widened(rounds: Rounds, places: int) -> Rounds:
    """With that many places in a row."""
    columns = np.minimum(np.arange(places), (own := rounds.index.shape[1]) - 1)
    wide = Rounds._make([*(array[:, columns] for array in rounds[:-3]), *rounds[-3:]])
    return wide._replace(index=np.where(np.arange(places) < own, wide.index, np.int32(-1)))
