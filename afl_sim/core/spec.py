"""What a simulation computes, as plain functions. A feature is a function from a spec to a spec."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base.errors import InputError
from afl_sim.base.records import Record, Tree
from afl_sim.core.state import CLIENTS, Ledger, Node, Row, State


class Ids(NamedTuple):
    """One arrival's numbers. They travel as one array of uint32, as each argument costs time."""

    seed: Any
    sender: Any
    receiver: Any
    job: Any  # how many the sender has had before on this link
    version: Any  # how many commits the receiver had made when the job started
    staleness: Any  # the commits since
    size: Any  # the sender's, from `Link.sizes`
    steps: Any  # that a policy chose, or 0
    place: Any  # among all arrivals
    time_bits: Any  # of `time` as a float32
    time_rest_bits: Any  # of a float32 for what that leaves out
    number_bits: Any = ()  # of a float32 for each of the event's further `numbers`

    @classmethod
    def of(cls, packed: Any) -> "Ids":
        own, rest = packed[: len(cls._fields) - 1], packed[len(cls._fields) - 1 :]
        return cls._make([*(jnp.unstack(own) if isinstance(own, jax.Array) else own), rest])

    @property
    def time(self) -> jax.Array:
        bits = jnp.array([self.time_bits, self.time_rest_bits], jnp.uint32)
        return jax.lax.bitcast_convert_type(bits, jnp.float32).astype(float).sum()


class Job(NamedTuple):
    """All that a message depends on, apart from the examples."""

    start: Node  # the version that it starts from
    node: Node  # the sender's entries that the worker `reads`
    consts: Tree
    packed_ids: Any

    @property
    def ids(self) -> Ids:
        return Ids.of(self.packed_ids)


class Result(NamedTuple):
    """What a worker gives."""

    message: Tree  # a clients' message is a dict with "delta" and "loss", among others
    changes: Node = {}  # to the sender's entries  # noqa: RUF012


class Round(NamedTuple):
    """What a commit is told."""

    ids: Ids  # of the arrival that it follows
    consts: Tree
    size: int | None  # see `Rule.sizes`


@dataclasses.dataclass(frozen=True, eq=False)
class Sampler(Record):
    """Draws the batches of a worker's steps, on the host.

    Attributes:
        examples: arrays by name, with a row for each example.
        draw: from rows of packed ids to each job's example indices by step, and to how many of
            each step's count. Zeros fill up the shorter jobs.
        steps: each sender's, unless a policy chooses.
        is_ragged: whether the senders' steps may differ, or a batch may be short.
    """

    examples: Mapping[str, Any]
    draw: Any
    steps: np.ndarray
    batch_size: int
    is_ragged: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Worker(Record):
    """How a sender makes a message: `begin`, then `step` for each batch, then `finish`.

    Attributes:
        finish: `(job, progress) -> Result`. A worker without steps needs no more than this.
        reads: the names of the sender's entries that a job needs. With none, one sender's jobs
            can be trained side by side.
        begin: `job -> progress`, which is any pytree.
        step: `(job, progress, batch, count, gradient) -> progress`. Only the first `count` examples
            of the batch count, or all for None.
        gradient: `(loss, params, batch, key) -> ((value, aux), gradient)`, where `loss` takes those
            last three and gives `(its mean over the batch, aux)`.
        guard: gets the whole job as a function without arguments, and calls it.
    """

    finish: Callable[[Job, Any], Result]
    reads: tuple[str, ...] = ()
    begin: Callable[[Job], Any] = lambda job: None
    step: Callable[..., Any] = lambda job, progress, *_: progress
    gradient: Callable[..., Any] = lambda loss, *args: jax.value_and_grad(loss, has_aux=True)(*args)
    sampler: Sampler | None = None
    guard: Callable[[Callable[[], Result]], Result] = lambda job: job()


def _loss_of(message: Tree) -> jax.Array:
    loss = jnp.float32(message.get("loss", 0) if isinstance(message, dict) else 0)
    return jnp.where(jnp.isfinite(loss), loss, jnp.inf)


@dataclasses.dataclass(frozen=True, eq=False)
class Rule(Record):
    """What a receiver does with messages. It gives the entries that change, in their old shapes.

    Attributes:
        add: `(receiver, sender, message, job) -> (the receiver's changes, the sender's)`.
        commit: `(receiver, round) -> changes`. The receiver's "model" then becomes a version.
        loss: `message -> the arrival's loss`. Infinity ends the run.
        took: `(receiver, its changes) -> whether it took the message`. If not, the loss is NaN.
        arrivals: how many the rule may get before a commit, or None for any number.
        sizes: from the numbers of arrivals that commits follow to the values of `round.size` that
            may occur. `commit` is compiled for each. With none, `round.size` is None.
        size: `receiver -> round.size`, as an array.
    """

    add: Callable[[Node, Node, Tree, Job], tuple[Node, Node]]
    commit: Callable[[Node, Round], Node] = lambda receiver, round: {}
    loss: Callable[[Tree], jax.Array] = _loss_of
    took: Callable[[Node, Node], Any] | None = None
    arrivals: range | None = None
    sizes: Callable[[Sequence[int]], Sequence[int]] = lambda counts: ()
    size: Callable[[Node], Any] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Link(Record):
    """One kind of message, from a group of nodes to the same or another group."""

    senders: str
    receivers: str
    worker: Worker
    rule: Rule
    sizes: np.ndarray | None = None  # each sender's whole number of examples; by default 1


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Spec(Record):
    """A star has the groups "server" and "clients", and one link, which is also called "clients".

    Attributes:
        schedule: the events, each of which names a link, a sender, a receiver and a version.
        model: the first.
        init: `model -> {group: the node that each of its members starts as}`.
        consts: arrays that never change. They are arguments of the kernels, and not part of them.
        counters: folds over the events, on the host.
        columns: `ledger -> columns of a row`, for what is known without training.
        metrics: `state -> columns of a row`, as arrays. A scan traces them, with only `nodes`.
        start: `state -> state`, on the host, for the first one.
        adopt: `state -> state`, for any that goes on under this spec. It may refuse it.
        sharding: `array -> jax.sharding.Sharding`, for every array of a node and of `consts`.
        terms: by name, what two simulations must agree in for one to scan the other's plan.
    """

    schedule: Any
    seed: int
    model: Node
    init: Callable[[Node], dict[str, Node]]
    links: dict[str, Link]
    consts: dict[str, Tree] = dataclasses.field(default_factory=dict)
    counters: dict[str, Any] = dataclasses.field(default_factory=dict)
    columns: tuple[Callable[[Ledger], Row], ...] = ()
    metrics: tuple[Callable[[State], Row], ...] = ()
    start: Callable[[State], State] = lambda state: state
    adopt: Callable[[State], State] = lambda state: state
    sharding: Callable[[Any], jax.sharding.Sharding] | None = None
    terms: dict[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def shapes(self) -> dict[str, Node]:
        return jax.eval_shape(self.init, self.model)

    def plus(self, **more: Any) -> "Spec":
        """With further `links`, `consts`, `counters` or `terms`, or `columns` or `metrics`."""
        old = {name: getattr(self, name) for name in more}
        new = {k: old[k] | x if isinstance(x, dict) else (*old[k], *x) for k, x in more.items()}
        return self.replace(**new)

    def with_link(self, name: str = CLIENTS, **changes: Any) -> "Spec":
        """With those fields of that link replaced."""
        return self.plus(links={name: self.links[name].replace(**changes)})

    def with_entries(self, group: str, entries: Callable[[dict[str, Node]], Node]) -> "Spec":
        """The nodes of a group, which may be new, also start with `entries(all first nodes)`."""

        def init(model: Node) -> dict[str, Node]:
            nodes = self.init(model)
            old, new = nodes.get(group, {}), entries(nodes)
            if taken := old.keys() & new.keys():
                raise InputError(f"The group {group} already has the entry {min(taken)!r}.")
            return nodes | {group: old | new}

        return self.replace(init=init)

    def placed(self, tree: Tree, put: Any = jax.device_put) -> Tree:
        return put(tree, jax.tree.map(self.sharding, tree)) if self.sharding else tree
