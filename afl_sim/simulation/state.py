"""The core's state, with the names by which users read it."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from immutables import Map

from afl_sim import core
from afl_sim.base import errors
from afl_sim.base.logs import Log
from afl_sim.base.records import Tree
from afl_sim.core import CLIENTS, SERVER, Counter, Spec
from afl_sim.features import skipping
from afl_sim.timing import Event
from afl_sim.timing.trees import EDGES


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup:
    """Which version each client holds. A change costs the same for ten clients as for a million."""

    base: np.ndarray
    changes: Map[int, int] = Map()  # noqa: RUF009

    def plus(self, events: Sequence[Event]) -> "Lookup":
        lists = itertools.chain.from_iterable(map(operator.attrgetter("before", "after"), events))
        return Lookup(self.base, self.changes.update(dict(itertools.chain.from_iterable(lists))))

    def __getitem__(self, client: int) -> int:
        return self.changes.get(client, self.base.item(client))

    def array(self) -> np.ndarray:
        lookup = self.base.copy()
        lookup[list(self.changes.keys())] = list(self.changes.values())
        return lookup

    def saved(self) -> dict[str, np.ndarray]:
        return {"lookup": self.array()}

    def restored(self, saved: dict[str, np.ndarray]) -> "Lookup":
        return Lookup(saved["lookup"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lookup) and np.array_equal(self.array(), other.array())

    def __hash__(self) -> int:
        return len(self.base)


def with_lookup(spec: Spec) -> Spec:
    """Its first value is known only when a policy has opened."""
    return spec.plus(counters={"lookup": Counter(Lookup(np.zeros(0, np.int32)), Lookup.plus)})


def with_holders(ledger: core.Ledger, lookup: Any) -> core.Ledger:
    return ledger.replace(counts=ledger.counts.set("lookup", Lookup(np.array(lookup, np.int32))))


class ASM(NamedTuple):
    """The asynchronous state manager. It holds just the versions in the lookup and the newest.

    Attributes:
        version: the newest.
        lookup: each client's start version, or -1 if it has no job.
        history: the parameters of each live version, oldest first.
    """

    version: int
    lookup: np.ndarray
    history: dict[int, Tree]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class State(core.State):
    """A simulation after some number of arrivals. It never changes, so it can be kept and reused.

    Attributes:
        versions: the live versions by their numbers, for
            [extensions](extending.md#writing-an-extension).
        nodes: a store for each group, as in `state.nodes["clients"].get(3)["memory"]`.
        ledger: what has been counted on the host.
    """

    @property
    def arrivals(self) -> int:
        """The number of steps taken so far."""
        return self.ledger.arrivals

    @property
    def time(self) -> float:
        """That of the last arrival."""
        return self.ledger.time

    @property
    def asm(self) -> ASM:
        """The lookup and the history, as a new array and a new dict."""
        history = {v: self.versions.get(v)["params"] for v in sorted(self.versions.entries)}
        return ASM(self.version, self.ledger.counts["lookup"].array(), history)

    @property
    def aggregator(self) -> Tree:
        """The rule's own state, with its buffer. `state.replace(aggregator=...)` edits it."""
        return self.server["aggregator"]

    @property
    def answers(self) -> Log:
        """What the policy has been told, for `schedule.given`."""
        return self.ledger.answers

    @property
    def version(self) -> int:
        """The number of rounds so far."""
        return self.ledger.version

    @property
    def params(self) -> Tree:
        """The current version's parameters."""
        return self.server["model"]["params"]

    @property
    def stats(self) -> Tree:
        """The current version's untrained state, such as BatchNorm statistics."""
        return self.server["model"]["stats"]

    @property
    def skipped_updates(self) -> int:
        """How many updates were left out for not being finite."""
        return _as_number(skipping.counts(self)["skipped_updates"])

    @property
    def skipped_rounds(self) -> int:
        """How many rounds were left out for not being finite."""
        return _as_number(skipping.counts(self)["skipped_rounds"])

    @property
    def memories(self) -> dict[int, Tree]:
        """The aggregator's memory of each client that has arrived so far, if it has any."""
        nodes = self.nodes[CLIENTS].entries.items()
        return {client: node["memory"] for client, node in nodes if node["memory"] is not None}

    @property
    def initial_memory(self) -> Tree:
        """The memory of all other clients."""
        return self.nodes[CLIENTS].default["memory"]

    def memory(self, client: int) -> Tree:
        """What the aggregator remembers of that `client`, or None without `init_memory`."""
        return self.nodes[CLIENTS].get(client)["memory"]

    def client_state(self, client: int) -> Tree:
        """What that `client` keeps between its jobs, or None without `init_state`."""
        errors.whole(0, len(self.ledger.counts["lookup"].base) - 1).check(client=client)
        kept = self.nodes[CLIENTS].get(int(client))["kept"]
        return kept and kept.state

    def node_params(self, index: int) -> Tree:
        """The parameters of the edge server or the peer with that `index`."""
        store, clients = self.nodes.get(EDGES, self.nodes[CLIENTS]), self.ledger.counts["lookup"]
        if "model" not in store.default or not len(clients.base):
            raise errors.InputError("node_params needs a topology, and no stack of plans.")
        count = len(store.entries if EDGES in self.nodes else clients.base)
        errors.whole(0, count - 1).check(index=index)
        return store.get(int(index))["model"]["params"]

    def replace(self, **changes: Any) -> Self:
        """A copy with those fields changed, or with another `aggregator`."""
        edited = {"aggregator": changes.pop("aggregator")} if "aggregator" in changes else {}
        return dataclasses.replace(self, **changes).changed(SERVER, 0, edited)

    def __repr__(self) -> str:
        return f"State(version={self.version}, arrivals={self.arrivals}, time={self.time:g})"


def _as_number(array: Any) -> Any:
    return array if isinstance(array, jax.core.Tracer) or array.ndim else array.item()


jax.tree_util.register_dataclass(State, ["versions", "nodes"], ["ledger"])
