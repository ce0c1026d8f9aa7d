"""The asynchronous state manager: which version each client holds, and those versions' weights."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from immutables import Map

from afl_sim.base.records import Tree
from afl_sim.timing.events import IDLE, Assignment


class Snapshot(NamedTuple):
    """All that a job takes from its start version."""

    params: Tree
    stats: Tree
    shared: Tree


@dataclasses.dataclass(frozen=True, eq=False)
class ASM:
    """Holds exactly the versions in the lookup and the current one, each once.

    The maps share structure, so a step costs the same for ten clients as for a million.
    """

    version: int
    _snapshots: Map[int, Snapshot] = dataclasses.field(repr=False)
    _holders: Map[int, int] = dataclasses.field(repr=False)  # the server counts as one
    _base: np.ndarray = dataclasses.field(repr=False)  # the lookup, before the changes
    _changes: Map[int, int] = dataclasses.field(repr=False)

    @property
    def lookup(self) -> np.ndarray:
        """Each client's start version, or -1 if it has no job. A new array every time."""
        lookup = self._base.copy()
        lookup[list(self._changes.keys())] = list(self._changes.values())
        return lookup

    @property
    def history(self) -> dict[int, Tree]:
        """The parameters of each live version, oldest first. A new dict every time."""
        return {version: self._snapshots[version].params for version in sorted(self._snapshots)}


def create(version: int, snapshots: Mapping[int, Snapshot], lookup: np.ndarray) -> ASM:
    held, counts = np.unique(np.append(lookup[lookup != IDLE], [version]), return_counts=True)
    holders = Map(zip(held.tolist(), counts.tolist(), strict=True))
    return ASM(version, Map(snapshots), holders, lookup, Map())


def snapshots(asm: ASM) -> Mapping[int, Snapshot]:
    return asm._snapshots


def holders(asm: ASM) -> Mapping[int, int]:
    """How many clients hold each live version. The server counts as one."""
    return asm._holders


def held_version(asm: ASM, client: int) -> int:
    """The version that the client's job started from, or `IDLE`."""
    return asm._changes.get(client, asm._base.item(client))


def count_clients(asm: ASM) -> int:
    return len(asm._base)


def assign(asm: ASM, assignments: Iterable[Assignment]) -> ASM:
    """Sets lookup entries, and purges the versions that nobody holds any more."""
    for client, version in assignments:
        moved = _hand_over(asm, asm._snapshots, held_version(asm, client), version)
        asm = ASM(asm.version, *moved, asm._base, asm._changes.set(client, version))
    return asm


def archive(asm: ASM, snapshot: Snapshot) -> ASM:
    """Adds the next version, and makes it the current one."""
    version = asm.version + 1
    moved = _hand_over(asm, asm._snapshots.set(version, snapshot), asm.version, version)
    return ASM(version, *moved, asm._base, asm._changes)


def jump(asm: ASM, version: int, lookup: Mapping[int, int], new: Mapping[int, Snapshot]) -> ASM:
    """Many steps at once: to that version, with those entries of the lookup and `new` versions."""
    change = collections.Counter([version, *lookup.values()])
    change.subtract([asm.version, *(held_version(asm, client) for client in lookup)])
    counts = {own: asm._holders.get(own, 0) + n for own, n in change.items() if own != IDLE}
    snapshots, holders = asm._snapshots.update(new), asm._holders.update(counts)
    for dropped in (own for own, count in counts.items() if not count):
        snapshots, holders = snapshots.delete(dropped), holders.delete(dropped)
    return ASM(version, snapshots, holders, asm._base, asm._changes.update(lookup))


def with_snapshots(asm: ASM, snapshots: Mapping[int, Snapshot]) -> ASM:
    return dataclasses.replace(asm, _snapshots=Map(snapshots))


def _hand_over(
    asm: ASM, snapshots: Map[int, Snapshot], old: int, new: int
) -> tuple[Map[int, Snapshot], Map[int, int]]:
    holders = asm._holders
    if new != IDLE:
        holders = holders.set(new, holders.get(new, 0) + 1)
    if old == IDLE:
        return snapshots, holders
    if holders[old] == 1:
        return snapshots.delete(old), holders.delete(old)
    return snapshots, holders.set(old, holders[old] - 1)
