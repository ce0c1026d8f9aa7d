"""What an aggregator is, and what it is told."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base.records import Record, Tree
from afl_sim.base.traffic import Effect


@dataclasses.dataclass(frozen=True)
class Population(Record):
    """What a rule's `init` is told. The numbers are Python integers, so they can set shapes.

    Attributes:
        num_clients: N.
        buffer_size: B, the most updates in a round.
        num_examples: n, the training examples of all clients.
        rounds_vary: whether a round may have fewer than B updates, as with a policy or a deadline.
        mean_latencies: an array with each client's, or None if the schedule has no clocks.
        message: zeros like what `client.send` gives, unless that reads what the rule shares.
    """

    num_clients: int
    buffer_size: int
    num_examples: int
    rounds_vary: bool = False
    mean_latencies: Any = dataclasses.field(default=None, compare=False, repr=False)
    message: Tree = dataclasses.field(default=None, compare=False, repr=False)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RoundSize:
    """Anywhere in a rule's state, it holds the number of updates taken during `commit`.

    That is a Python integer, so `commit` is compiled once for each size that occurs. Where every
    round has B, it stays None.
    """

    count: int | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Update(Record):
    """The outcome of a job. Edit it with `update.replace(delta=...)`.

    Attributes:
        start: the parameters that the job started from.
        delta: the trained parameters minus `start`.
        shared: what `share` gave for the start version.
        stats: the model's untrained state after the job. The simulation averages it.
        loss: the mean of the job's batch losses.
        steps: the number of local steps.
        learning_rate: the client's step size, with s_i.
        index: the arrival that this update belongs to, counted from 0.
        kept: what the client keeps for its next job. An aggregator does not get to see it.
        server_gradient: in `add`, `params -> gradient` on the data's `server` examples, if any.
        message: what `client.send` gave, if anything.
        settings: the numbers that a policy has given to the job, by name.
        mask: with `algorithm.widths`, 1 for each weight that the job has trained, and else 0.
        beside: for afl_sim's own use. It carries an extension's messages to `server_step`.
    """

    start: Tree
    delta: Tree
    shared: Tree
    stats: Tree
    loss: jax.Array
    steps: jax.Array
    learning_rate: jax.Array
    index: int
    kept: Tree = None
    server_gradient: Any = dataclasses.field(default=None, metadata={"static": True})
    beside: Tree = None
    message: Tree = None
    settings: Any = None
    mask: Tree = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arrival(Record):
    """Who sent an update, and when.

    Attributes:
        client: its index.
        staleness: `version` minus the job's start version.
        size: n_i, its number of training examples.
        version: the server's.
        key: a random key that belongs to this job alone.
        time: the simulated time.
    """

    client: jax.Array
    staleness: jax.Array
    size: jax.Array
    version: jax.Array
    key: jax.Array
    time: Any = None

    def __post_init__(self) -> None:
        # A rule may make a blank one, or a stack of them, and later put real ones in its place.
        if self.time is None and self.client is not None:
            object.__setattr__(self, "time", jnp.zeros(np.shape(self.client)))


@dataclasses.dataclass(frozen=True)
class Aggregator(Record):
    """A server rule, as pure, jittable functions. State and memory keep their shapes and dtypes.

    Attributes:
        init: `(params, population) -> state`.
        add: `(state, memory, update, arrival) -> (state, memory)`, at every arrival. `memory`
            is the arriving client's, or None without `init_memory`.
        commit: `(state, params, key) -> (params, state)`, at the end of each round.
        init_memory: `params -> memory`, which each client has until its first arrival.
        share: `state -> anything`, archived with each version for the jobs that start from it.
        traffic: set by `transformed`, so that bytes can be counted.

    Examples:
        The sign of the summed updates:

        >>> import optax
        >>> def add(total, memory, update, arrival):
        ...     return optax.tree.add(total, update.delta), memory
        >>> def commit(total, params, key):
        ...     params = jax.tree.map(lambda x, s: x + 0.01 * jnp.sign(s), params, total)
        ...     return params, optax.tree.zeros_like(total)
        >>> rule = Aggregator(lambda params, population: optax.tree.zeros_like(params), add, commit)
    """

    init: Callable[[Tree, Population], Tree]
    add: Callable[[Tree, Tree, Update, Arrival], tuple[Tree, Tree]]
    commit: Callable[[Tree, Tree, jax.Array], tuple[Tree, Tree]]
    init_memory: Callable[[Tree], Tree] | None = None
    share: Callable[[Tree], Tree] | None = None
    traffic: Effect | None = dataclasses.field(default=None, compare=False)
