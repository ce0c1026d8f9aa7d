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
from afl_sim.core.step import arrival_ids
from afl_sim.timing import Event
from afl_sim.timing.events import IDLE, Assignment


class Rounds(NamedTuple):
    """Each array has a row for each round. Those of arrivals have B places in a row."""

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
        events: the arrivals of each round.
        loaded: the earlier versions that jobs start from, in the order of their slots.
        slots: of those and of each new version. A slot is used again when its version is dropped.
        clients: each one's slot.
        live_versions: after each round.
    """

    events: list[list[Event]]
    loaded: list[int]
    slots: dict[int, int]
    clients: dict[int, int]
    live_versions: list[int]


def follow(history: ASM, events: list[Event], clients: Iterable[int] = ()) -> Stretch:
    """`clients` get slots although they may not arrive."""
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

    rounds, live_versions = list[list[Event]]([[]]), []
    for event in events:
        rounds[-1].append(event)
        assign(event.before)
        if event.committed:
            release(version)
            version += 1
            holders[version], slots[version] = 1, free.pop() if free else next(unused)
            assign(event.after)
            live_versions.append(len(holders))
            rounds.append([])
    seen = dict.fromkeys([*clients, *(event.client for event in events)])
    places = {client: slot for slot, client in enumerate(seen, 1)}
    return Stretch(list(filter(None, rounds)), loaded, slots, places, live_versions)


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
    places, firsts = np.arange(parts.schedule.buffer_size), np.cumsum(lengths) - lengths
    rows = firsts[:, None] + np.minimum(places, lengths[:, None] - 1)
    job_ids, ids, index, starts, clients, examples, counts = (own[rows] for own in of_arrivals)
    versions = stretch.loaded[-1] + np.arange(len(lengths))
    sizes = lengths + buffered * (firsts == 0)
    sizes[-1] *= events[-1].committed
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
        sizes.astype(np.int32),
    )
