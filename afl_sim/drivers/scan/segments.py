"""A segment of the schedule as arrays, with a slot for each version and node that it needs."""

import itertools
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from afl_sim import core
from afl_sim.core import SERVER, Spec
from afl_sim.timing import Event


class Rounds(NamedTuple):
    """A row for each run of arrivals over one link, up to a commit. All rows are equally wide."""

    packed_ids: Any
    slots: Any  # of each arrival's sender, receiver and start version
    is_real: Any  # a place that is not used repeats its row's last arrival, so all stays finite
    batches: dict[str, tuple[Any, Any]]  # what each link's sampler has drawn
    link: Any  # its place among the spec's
    made: Any  # the slot of the version that is made after the row, or -1


class Segment(NamedTuple):
    """What stays on the host.

    Attributes:
        events: the arrivals of each row.
        loaded: the earlier versions that jobs start from, in the order of their slots.
        versions: the slots of those and of each new one. A dropped version's slot is used again.
        nodes: the slots of each group but the server's. Slot 0 stands for all other nodes.
    """

    events: list[list[Event]]
    loaded: list[int]
    versions: dict[int, int]
    nodes: dict[str, dict[int, int]]

    @property
    def counts(self) -> tuple[int, ...]:
        """Of the slots for versions, and for each group."""
        return max(self.versions.values()) + 1, *(len(slots) + 1 for slots in self.nodes.values())


def follow(
    spec: Spec, events: list[Event], known: Mapping[str, Iterable[int]], cuts: Container[int]
) -> Segment:
    """The `known` nodes get slots even if they take no part. Rows also end at the `cuts`."""
    loaded = sorted({event.source for event in events} - {event.made for event in events})
    versions, free = {version: slot for slot, version in enumerate(loaded)}, list[int]()
    unused, rows, is_open = itertools.count(len(loaded)), list[list[Event]](), False
    for place, event in enumerate(events, 1):
        if is_open and event.link == rows[-1][0].link:
            rows[-1].append(event)
        else:
            rows.append([event])
        for version in event.dropped:
            if version in versions:
                free.append(versions[version])
        if event.made is not None:
            versions[event.made] = free.pop() if free else next(unused)
        is_open = event.made is None and place not in cuts
    seen = {group: dict.fromkeys(known.get(group, ())) for group in sorted(spec.shapes)}
    for name, link in spec.links.items():
        seen[link.senders] |= dict.fromkeys([e.client for e in events if e.link == name])
        seen[link.receivers] |= dict.fromkeys([e.receiver for e in events if e.link == name])
    del seen[SERVER]
    nodes = {group: dict(zip(found, itertools.count(1))) for group, found in seen.items()}
    return Segment(rows, loaded, versions, nodes)


def as_arrays(spec: Spec, segment: Segment, first: int) -> Rounds:
    """`first` is the first arrival's place among all."""
    events, names = list(itertools.chain(*segment.events)), list(spec.links)
    ids, nodes = core.pack_ids(spec, events, first), segment.nodes | {SERVER: {0: 0}}
    ends = {name: (nodes[link.senders], nodes[link.receivers]) for name, link in spec.links.items()}
    slots = [
        (ends[e.link][0][e.client], ends[e.link][1][e.receiver], segment.versions[e.source])
        for e in events
    ]
    lengths = np.array(list(map(len, segment.events)))
    places, firsts = np.arange(lengths.max()), np.cumsum(lengths) - lengths
    rows = firsts[:, None] + np.minimum(places, lengths[:, None] - 1)
    links, batches = np.array([names.index(event.link) for event in events], np.int32), {}
    for place, (name, link) in enumerate(spec.links.items()):
        if sampler := link.worker.sampler:
            # Other links' rows get some batches too, which nothing reads.
            is_sent = links == place
            drawn = sampler.draw(ids[is_sent] if is_sent.any() else ids[:1] * 0)
            indices, counts = (array[(np.cumsum(is_sent) - 1)[rows]] for array in drawn)
            batches[name] = indices, counts
    made = [-1 if e.made is None else segment.versions[e.made] for *_, e in segment.events]
    of_arrivals = ids[rows], np.array(slots, np.int32)[rows], places < lengths[:, None], batches
    return Rounds(*of_arrivals, links[firsts], np.array(made, np.int32))


def widened(rounds: Rounds, places: int) -> Rounds:
    """With that many places in a row."""
    columns = np.minimum(np.arange(places), (width := rounds.is_real.shape[1]) - 1)
    ids, slots, is_real, batches = jax.tree.map(lambda array: array[:, columns], rounds[:4])
    return Rounds(ids, slots, is_real & (np.arange(places) < width), batches, *rounds[4:])


def with_blanks(rounds: Rounds, rows: np.ndarray, is_real: np.ndarray) -> Rounds:
    """Those `rows`, of which the others change nothing."""
    taken = jax.tree.map(lambda array: array[rows], rounds)
    made = np.where(is_real, taken.made, -1)
    return taken._replace(is_real=taken.is_real & is_real[:, None], made=made)
