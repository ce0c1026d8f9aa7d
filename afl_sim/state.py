"""Everything that a simulation needs in order to go on."""

import dataclasses
from typing import Any, NamedTuple

from immutables import Map

from afl_sim.asm import ASM, Snapshot, snapshots
from afl_sim.records import Record, Tree

Row = dict[str, Any]  # one round's metrics


class Tally(NamedTuple):
    """What the simulation itself gathers over a round, beside the aggregator."""

    stats: Tree  # the mean of the clients', weighted by size
    size_sum: int = 0
    accepted: int = 0
    loss_sum: float = 0.0
    staleness_sum: int = 0
    staleness_max: int = 0


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class State(Record):
    """A simulation after some number of arrivals. It never changes, so it can be kept and reused.

    Attributes:
        arrivals: steps taken so far.
        time: of the last arrival.
        asm: the lookup and the history.
        aggregator: the rule's own state, with its buffer.
        memories: of the clients that have arrived so far, if the rule has any.
        initial_memory: that of all other clients.
        skipped_updates, skipped_rounds: how many were left out for not being finite.
    """

    arrivals: int
    time: float
    asm: ASM
    aggregator: Tree
    memories: Map[int, Tree]
    initial_memory: Tree
    _tally: Tally
    _last_round: Row | None = None
    skipped_updates: int = 0
    skipped_rounds: int = 0

    @property
    def version(self) -> int:
        """The number of rounds so far."""
        return self.asm.version

    @property
    def params(self) -> Tree:
        """The current version's parameters."""
        return current(self).params

    @property
    def stats(self) -> Tree:
        """The current version's untrained state, such as BatchNorm statistics."""
        return current(self).stats

    def memory(self, client: int) -> Tree:
        return self.memories.get(client, self.initial_memory)

    def __repr__(self) -> str:
        return f"State(version={self.version}, arrivals={self.arrivals}, time={self.time:g})"


def current(state: State) -> Snapshot:
    return snapshots(state.asm)[state.version]


def make_row(state: State, metrics: Row) -> Row:
    """The row of the state's current version, given its evaluation."""
    record = state._last_round or {}
    when = {"round": state.version, "arrivals": record["arrivals"], "time": record["time"]}
    return {**when, **metrics, **record}
