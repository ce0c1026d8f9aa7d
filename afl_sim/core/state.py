"""Everything that a simulation needs in order to go on. Nothing here is ever changed in place."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax
from immutables import Map

from afl_sim.base.logs import EMPTY, Log
from afl_sim.base.records import Record, Tree

# All that one client or server keeps, by name. A node that receives has the entry "model", which
# is a dict with at least "params". A version is such a model, as it was at some commit.
Node = dict[str, Tree]
Row = dict[str, Any]  # of metrics

SERVER = "server"  # the group of the one node whose commits end rounds, and whose model is scored
CLIENTS = "clients"  # the group of the nodes that hold data, and the link over which they send


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """A store of nodes or versions by their indices. A scan's is dense, with the same methods.

    The maps share structure, so a change costs the same for ten nodes as for a million.
    """

    default: Node  # of every index that has not been put
    entries: Map[int, Node] = Map()  # noqa: RUF009

    def get(self, index: int) -> Node:
        return self.entries.get(index, self.default)

    def put(self, index: int, changes: Node) -> "Sparse":
        """With those entries replaced."""
        return Sparse(self.default, self.entries.set(index, self.get(index) | changes))

    def total(self, name: str) -> Any:
        """The sum of an entry that starts at 0."""
        return sum(node[name] for node in self.entries.values())

    def without(self, indices: Iterable[int]) -> "Sparse":
        entries = self.entries
        for index in indices:
            entries = entries.delete(index) if index in entries else entries
        return Sparse(self.default, entries)

    def tree_flatten(self) -> tuple[list[Node], tuple[int, ...]]:
        indices = tuple(sorted(self.entries))
        return [self.default, *map(self.get, indices)], indices

    @classmethod
    def tree_unflatten(cls, indices: tuple[int, ...], nodes: list[Node]) -> "Sparse":
        return cls(nodes[0], Map(zip(indices, nodes[1:], strict=True)))


@dataclasses.dataclass(frozen=True)
class Ledger(Record):
    """What the host knows of the arrivals so far. The transition never reads it.

    Attributes:
        arrivals: their number, over all links.
        version: the number of rounds.
        time: of the last arrival.
        now: the same, or the time of a later commit, as at a deadline.
        answers: what a policy has been told.
        losses: of all arrivals, where a policy may ask for them.
        counts: the value of each of the spec's counters.
    """

    arrivals: int = 0
    version: int = 0
    time: float = 0.0
    now: float = 0.0
    answers: Log = EMPTY
    losses: Log | None = None
    counts: Map[str, Any] = Map()  # noqa: RUF009


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class State(Record):
    """A pytree, whose ledger is static.

    Attributes:
        versions: the models that jobs may still start from.
        nodes: a store for each group of nodes.
    """

    versions: Any
    nodes: dict[str, Any]
    ledger: Ledger = Ledger()

    @property
    def server(self) -> Node:
        return self.nodes[SERVER].get(0)

    def changed(self, group: str, index: Any, changes: Node) -> Self:
        """With those entries of one node replaced."""
        if not changes:
            return self
        nodes = self.nodes | {group: self.nodes[group].put(index, changes)}
        return type(self)(self.versions, nodes, self.ledger)


jax.tree_util.register_dataclass(State, ["versions", "nodes"], ["ledger"])
