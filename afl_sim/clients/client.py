"""What users say of local training."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from afl_sim.base import errors
from afl_sim.base.records import Record, Tree
from afl_sim.base.traffic import Effect
from afl_sim.clients import composition
from afl_sim.models.layer_order import Layer

HOOKS = ("init_state", "begin", "update_state", "finish", "personal")
OPTIMIZER = errors.Accepts(
    "a function of the learning rate, such as optax.adam (not optax.adam(0.01))", callable
)


@dataclasses.dataclass(frozen=True)
class LocalStep(Record):
    """What a client's functions know at a local step, and before the first and after the last.

    Attributes:
        start: the server's parameters of the job's start version.
        shared: what the aggregator's `share` gave for that version.
        memory: the client's memory, if the client `reads_memory`.
        client: its index.
        version: the one that the job started from.
        step: the index of the step in the job.
        key: for the rule's own randomness.
        gradient: `params -> gradient` on this step's batch, for rules that look elsewhere.
        state: the client's own state.
        size: n_i.
        relative_size: s_i = N n_i / n.
        learning_rate: the job's.
        delta: in `finish`, what the job would send without it.
    """

    start: Tree
    shared: Tree
    memory: Tree
    client: jax.Array
    version: jax.Array
    step: jax.Array
    key: jax.Array
    gradient: Callable[[Tree], Tree]
    state: Tree = None
    size: Any = None
    relative_size: Any = None
    learning_rate: Any = None
    delta: Tree = None


Rule = Callable[[Tree, Tree, LocalStep], Tree]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Client(Record):
    """How a client trains. With SGD: z <- z - lr * s_i * (gradient + weight_decay * z).

    Attributes:
        steps: local steps in a job, on batches drawn with replacement.
        epochs: shuffled passes over the client's data, in place of `steps`.
        batch_size: examples in a step, or None for all of the client's.
        learning_rate: a number, or a schedule over the job's start version, such as optax's.
        weight_decay: on every parameter.
        optimizer: `learning_rate -> optax.GradientTransformation`. Every job starts it afresh.
        keep_optimizer_state: its state lasts from a client's job to the next instead, so that its
            momentum goes on and its schedules count local steps.
        rule: `(gradient, params, local: LocalStep) -> gradient`, applied before the optimizer.
        reads_memory: gives `rule` the client's memory. One client's jobs then cannot overlap.
        scale_by_size: s_i = N * n_i / n in place of 1. The algorithm sets this.
        init_state: `params -> state`, which each client has until its first arrival.
        begin: `(params, state, local) -> params`: what a job trains from.
        update_state: `(params, state, local) -> state`, at each local step.
        finish: `(params, state, local) -> (delta, state)`: what it sends, and what it keeps. By
            default, delta is `params - local.start`.
        personal: `(params, state) -> params`: the model that the client is evaluated with.
        keeps_stats: each client has its own BatchNorm statistics, and sends none.
        for_layers: `layers -> Client`, which replaces this one once the model is known. It gets
            the model's `Layer`s in the order of their use.
        traffic: set by the bundled clients that send less, so that bytes can be counted.
    """

    steps: int = 10
    epochs: int | None = None
    batch_size: int | None = 32
    learning_rate: float | Callable[[jax.Array], Any] = 0.05
    weight_decay: float = 0.0
    optimizer: Callable[[Any], optax.GradientTransformation] = optax.sgd
    keep_optimizer_state: bool = False
    rule: Rule | None = None
    reads_memory: bool = False
    scale_by_size: bool = False
    init_state: Callable[[Tree], Tree] | None = None
    begin: Callable[[Tree, Tree, LocalStep], Tree] | None = None
    update_state: Callable[[Tree, Tree, LocalStep], Tree] | None = None
    finish: Callable[[Tree, Tree, LocalStep], tuple[Tree, Tree]] | None = None
    personal: Callable[[Tree, Tree], Tree] | None = None
    keeps_stats: bool = False
    for_layers: Callable[[list[Layer]], "Client"] | None = None
    traffic: Effect | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        errors.COUNT.check(steps=self.steps)
        (errors.COUNT | errors.NONE).check(epochs=self.epochs, batch_size=self.batch_size)
        (errors.NON_NEGATIVE | errors.FUNCTION).check(learning_rate=self.learning_rate)
        errors.NON_NEGATIVE.check(weight_decay=self.weight_decay)
        OPTIMIZER.check(optimizer=self.optimizer)
        for name in HOOKS:
            (errors.FUNCTION | errors.NONE).check(**{name: getattr(self, name)})

    def wrap(self, name: str, *, nest: bool = False, **hooks: Any) -> "Client":
        """This client inside a further method. Any number compose, as optax's transformations do.

        The method's `begin` comes before this client's, and its other hooks after. So its `finish`
        finds in `local.delta` what this client would send. Only one may give a personal model.

        Args:
            name: if both keep a state, a client's is `{name: the method's, "own": this one's}`.
            nest: gives it that form even if this one keeps none.
            hooks: any of `init_state`, `begin`, `rule`, `update_state`, `finish`, `personal` and
                `traffic`. Each sees the method's own state alone.

        Examples:
            >>> client = Client().wrap("decay", rule=lambda g, z, local: optax.tree.add(g, z))
        """
        if choose := self.for_layers:
            return self.replace(for_layers=lambda own: choose(own).wrap(name, nest=nest, **hooks))
        return self.replace(**composition.compose(self, Client(**hooks), name, nest))


def count_steps(client: Client, sizes: np.ndarray) -> np.ndarray:
    """The local steps in a job, for clients of those sizes."""
    if client.epochs is None or client.batch_size is None:
        return np.full(np.shape(sizes), client.epochs or client.steps)
    return client.epochs * -(-sizes // client.batch_size)
