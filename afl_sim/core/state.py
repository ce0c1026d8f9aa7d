"""Everything that a simulation needs in order to go on."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from immutables import Map

from afl_sim.base import errors
from afl_sim.base.logs import EMPTY, Log
from afl_sim.base.records import Record, Tree
from afl_sim.clients.job import Kept
from afl_sim.core.asm import ASM, Snapshot, count_clients, snapshots, with_snapshots
from afl_sim.core.counts import BEFORE_ANY_ROUND, Counts, Row
from afl_sim.privacy.accountant import Account


class ClientState(NamedTuple):
    """All that belongs to one client."""

    memory: Tree  # the aggregator's
    kept: Kept | None


class Tally(NamedTuple):
    """What the step gathers from the updates, beside the aggregator."""

    stats: Tree  # the mean of the round's, weighted by size
    size_sum: Any
    accepted: Any
    loss_sum: Any
    train_loss: Any  # of the last round
    skipped_updates: Any
    skipped_rounds: Any


class Buffer(NamedTuple):
    """The server's arrays that an arrival changes."""

    aggregator: Tree
    tally: Tally


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class State(Record):
    """A simulation after some number of arrivals. It never changes, so it can be kept and reused.

    Attributes:
        arrivals: steps taken so far.
        time: of the last arrival.
        asm: the lookup and the history.
        aggregator: the rule's own state, with its buffer.
        answers: what the policy has been told, for `schedule.given`.
        clients: for afl_sim's own use, as are the fields after it. They may change in any release.
    """

    arrivals: int
    time: float
    asm: ASM
    aggregator: Tree
    answers: Log = EMPTY
    _: dataclasses.KW_ONLY
    clients: Map[int, ClientState]  # those that have arrived, if anything belongs to clients
    newcomer: ClientState  # all others
    tally: Tally
    counts: Counts
    hyperparameters: dict[str, Any]  # the small arrays of the rule's first state
    account: Account | None = None  # of privacy, up to the last round
    losses: Log | None = None  # of all arrivals, where a policy may ask for them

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

    @property
    def skipped_updates(self) -> int:
        """How many updates were left out for not being finite."""
        return _as_number(self.tally.skipped_updates)

    @property
    def skipped_rounds(self) -> int:
        """How many rounds were left out for not being finite."""
        return _as_number(self.tally.skipped_rounds)

    @property
    def memories(self) -> dict[int, Tree]:
        """The aggregator's memory of each client that has arrived so far, if it has any."""
        return {c: own.memory for c, own in self.clients.items() if own.memory is not None}

    @property
    def initial_memory(self) -> Tree:
        """The memory of all other clients."""
        return self.newcomer.memory

    def memory(self, client: int) -> Tree:
        """What the aggregator remembers of that `client`, or None without `init_memory`."""
        return of_client(self, client).memory

    def client_state(self, client: int) -> Tree:
        """What that `client` keeps between its jobs, or None without `init_state`."""
        errors.whole(0, count_clients(self.asm) - 1).check(client=client)
        kept = of_client(self, int(client)).kept
        return kept and kept.state

    def __repr__(self) -> str:
        return f"State(version={self.version}, arrivals={self.arrivals}, time={self.time:g})"


def current(state: State) -> Snapshot:
    return snapshots(state.asm)[state.version]


def of_client(state: State, client: int) -> ClientState:
    return state.clients.get(client, state.newcomer)


def has_client_states(state: State) -> bool:
    return state.newcomer.memory is not None or state.newcomer.kept is not None


def make_row(state: State, metrics: Row) -> Row:
    """The row of the state's current version, given its evaluation."""
    last = state.counts.last_round or BEFORE_ANY_ROUND
    when = {"round": state.version, "arrivals": last["arrivals"], "time": last["time"]}
    loss = float(state.tally.train_loss) if state.version else math.nan
    return {**when, **metrics, "train_loss": loss, **last}


def _as_number(array: Any) -> Any:
    return array if isinstance(array, jax.core.Tracer) or array.ndim else array.item()


class _Static:
    """The part of a state that is no array. It is equal at one point of one schedule."""

    def __init__(self, state: State) -> None:
        self.keys = tuple(sorted(snapshots(state.asm))), tuple(sorted(state.clients))
        counts = state.counts._replace(last_round=None), *(state.counts.last_round or {}).values()
        logs = map(id, (state.account, state.losses, state.answers))
        where = state.arrivals, state.time, state.asm.lookup.tobytes()
        self._identity = *where, *counts, *logs, self.keys
        arrays = dict.fromkeys(["aggregator", "clients", "newcomer", "tally", "hyperparameters"])
        self.state = state.replace(asm=with_snapshots(state.asm, {}), **arrays)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def _flatten(state: State) -> tuple[tuple[Any, ...], _Static]:
    static = _Static(state)
    history = [snapshots(state.asm)[version] for version in static.keys[0]]
    clients = [state.clients[client] for client in static.keys[1]]
    arrays = state.aggregator, state.newcomer, state.tally, state.hyperparameters
    return (history, clients, *arrays), static


def _unflatten(static: _Static, children: Any) -> State:
    history, clients, aggregator, newcomer, tally, hyperparameters = children
    return static.state.replace(
        asm=with_snapshots(static.state.asm, dict(zip(static.keys[0], history, strict=True))),
        clients=Map(zip(static.keys[1], clients, strict=True)),
        aggregator=aggregator,
        newcomer=newcomer,
        tally=tally,
        hyperparameters=hyperparameters,
    )


jax.tree_util.register_pytree_node(State, _flatten, _unflatten)
