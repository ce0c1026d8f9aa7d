"""What users say of local training."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import jax
import numpy as np
import optax

from afl_sim.base import errors
from afl_sim.base.declarations import HOOK, WORK, Checked, Unused
from afl_sim.base.errors import BOOLEAN, FUNCTION
from afl_sim.base.records import Record, Tree
from afl_sim.base.traffic import Effect
from afl_sim.clients import composition
from afl_sim.models.layer_order import Layer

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
        gradient: `params -> gradient` on this step's batch, for rules that look elsewhere. With a
            key as second argument, it draws another batch, and so works in every hook but `loss`.
        state: the client's own state.
        size: n_i.
        relative_size: s_i = N n_i / n.
        learning_rate: the job's.
        delta: in `finish`, what the job would send without it.
        batch: in `loss`, the `Pass` of the parameters over this step's batch.
        forward: `params -> Pass` over this step's batch, in evaluation mode.
        mean: `(function, params) -> the mean of function(a Pass)` over all of the client's
            examples, in evaluation mode.
        settings: the numbers that a policy has given to this job, by name.
        models: with `algorithm.models`, the whole version. `begin` chooses `start` from it.
    """

    start: Tree
    shared: Tree
    memory: Tree
    client: jax.Array
    version: jax.Array
    step: jax.Array
    key: jax.Array
    gradient: Callable[..., Tree]
    state: Tree = None
    size: Any = None
    relative_size: Any = None
    learning_rate: Any = None
    delta: Tree = None
    batch: Any = None
    forward: Any = None
    mean: Any = None
    settings: Any = None
    models: Tree = None


Rule = Callable[[Tree, Tree, LocalStep], Tree]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Client(Checked, Record):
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
        init_state: `params -> state`, for [clients with state](extending.md#clients-with-state).
        begin: `(params, state, local) -> params`: what a job trains from.
        update_state: `(params, state, local) -> state`, at each local step.
        finish: `(params, state, local) -> (delta, state)`: what it sends, and what it keeps. By
            default, delta is `params - local.start`.
        personal: `(params, state) -> params`: the model that the client is evaluated with.
        loss: `(params, state, local) -> a loss for each example`: [what a step
            minimises](extending.md#a-loss-of-your-own).
        send: `(params, state, local) -> any pytree`, after `finish`. The rule finds it in
            `update.message`.
        cost: the work of a local step, in plain ones. Where steps take time, it multiplies a job's
            duration. Each method multiplies it by its own.
        keeps_stats: each client has its own BatchNorm statistics, and sends none.
        for_layers: `layers -> Client`, which replaces this one once the model is known. It gets
            the model's `Layer`s in the order of their use.
        traffic: set by the bundled clients that send less, so that bytes can be counted.
    """

    steps: Annotated[int, errors.COUNT, WORK] = 10
    epochs: Annotated[int | None, errors.COUNT, WORK] = None
    batch_size: Annotated[int | None, errors.COUNT, WORK] = 32
    learning_rate: Annotated[float | Callable[..., Any], errors.NON_NEGATIVE | FUNCTION] = 0.05
    weight_decay: Annotated[float, errors.NON_NEGATIVE] = 0.0
    optimizer: Annotated[Callable[[Any], optax.GradientTransformation], OPTIMIZER] = optax.sgd
    keep_optimizer_state: Annotated[bool, BOOLEAN] = False
    rule: Annotated[Rule | None, FUNCTION, HOOK] = None
    reads_memory: Annotated[bool, BOOLEAN, Unused("without client.rule")] = False
    scale_by_size: bool = False
    init_state: Annotated[Callable[[Tree], Tree] | None, FUNCTION, HOOK] = None
    begin: Annotated[Rule | None, FUNCTION, HOOK] = None
    update_state: Annotated[Rule | None, FUNCTION, HOOK] = None
    finish: Annotated[Rule | None, FUNCTION, HOOK] = None
    personal: Annotated[Callable[[Tree, Tree], Tree] | None, FUNCTION, HOOK] = None
    loss: Annotated[Rule | None, FUNCTION, HOOK] = None
    send: Annotated[Rule | None, FUNCTION, HOOK] = None
    cost: Annotated[float, errors.POSITIVE] = 1.0
    keeps_stats: Annotated[bool, BOOLEAN] = False
    for_layers: Callable[[list[Layer]], "Client"] | None = None
    traffic: Effect | None = dataclasses.field(default=None, compare=False)

    def wrap(self, name: str, *, nest: bool = False, **hooks: Any) -> "Client":
        """This client inside a further method. Any number compose, as optax's transformations do.

        The method's `begin` comes before this client's, and its other hooks after. So its `finish`
        finds in `local.delta` what this client would send. Only one may give a personal model.

        Args:
            name: if both keep a state, a client's is `{name: the method's, "own": this one's}`.
                If both send a message, that has the same form.
            nest: gives it that form even if this one keeps none.
            hooks: any of `init_state`, `begin`, `rule`, `update_state`, `finish`, `personal`,
                `loss`, `send`, `cost` and `traffic`. Each sees the method's own state alone.

        Examples:
            >>> client = Client().wrap("decay", rule=lambda g, z, local: optax.tree.add(g, z))
        """
        if choose := self.for_layers:
            return self.replace(for_layers=lambda xs: choose(xs).wrap(name, nest=nest, **hooks))
        return self.replace(**composition.compose(self, Client(**hooks), name, nest))


def count_steps(client: Client, sizes: np.ndarray) -> np.ndarray:
    """The local steps in a job, for clients of those sizes."""
    if client.epochs is None or client.batch_size is None:
        return np.full(np.shape(sizes), client.epochs or client.steps)
    return client.epochs * -(-sizes // client.batch_size)
