"""How a peer makes one model of its own and its neighbours': the inbox, and `topology.mix`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.aggregators import attacks, reducers
from afl_sim.aggregators.attacks import Attack
from afl_sim.aggregators.robust import KRUM_SPARE, withstood
from afl_sim.base.records import Tree, conform, toward
from afl_sim.base.tracing import traced
from afl_sim.core import Node

Mix = Callable[[Tree, Tree, jax.Array], Tree]


def reduction(name: str, byzantine: int | None) -> Mix:
    """Of the peer's own model and its neighbours' alike, without their weights."""

    def mix(own: Tree, others: Tree, weights: jax.Array) -> Tree:
        rows, count = _in_front(own, others), len(weights) + 1
        bad = max(1, withstood(count, None, KRUM_SPARE)) if byzantine is None else byzantine
        bad = max(0, min(bad, withstood(count, None, KRUM_SPARE if name == "krum" else 1)))
        more = {"median": (), "geometric_median": (), "centered_clipping": (own,)}.get(name, (bad,))
        return getattr(reducers, name)(rows, *more)

    return mix


def weighted_mean(own: Tree, others: Tree, weights: jax.Array) -> Tree:
    def leaf(x: jax.Array, rows: jax.Array) -> jax.Array:
        return x + jnp.tensordot(weights.astype(x.dtype), rows - x, 1, precision="highest")

    return jax.tree.map(leaf, own, others)


def called(mix: Mix, own: Tree, others: Tree, weights: jax.Array) -> Tree:
    with traced("topology.mix"):
        return conform("topology.mix", (mix(own, others, weights),), params=own)[0]


@dataclasses.dataclass(frozen=True)
class Inbox:
    """The entries of the watcher, which gathers the models for one peer after another.

    It has their running mean as `heard`, and only for a `mix` also their `rows`.

    Attributes:
        counts: how many models a peer may get.
        attack: one that forges the attackers' models from the honest ones.
    """

    mix: Mix | None
    counts: Sequence[int]
    attack: Attack | None

    def empty(self, model: Node) -> Node:
        entries = {"heard": (optax.tree.zeros_like(model), jnp.zeros(()), jnp.int32(0))}
        row = model["params"], jnp.zeros(()), jnp.int32(0)  # with its weight and its sender
        rows = jax.tree.map(lambda x: jnp.zeros((max(self.counts), *x.shape), x.dtype), row)
        return entries | ({"rows": rows} if self.mix else {})

    def add(self, inbox: Node, model: Node, weight: jax.Array, sender: jax.Array) -> Node:
        mean, total, count = inbox["heard"]
        total = total + weight
        changes = {"heard": (toward(mean, model, weight / total), total, count + 1)}
        if not self.mix:
            return changes
        new = model["params"], weight, sender
        return changes | {"rows": jax.tree.map(lambda x, y: x.at[count].set(y), inbox["rows"], new)}

    def mixed(self, inbox: Node, own: Node, total: Any, start: Tree, arrival: Any) -> Node:
        """`total` is the sum of all weights, and `start` the peer's parameters before its job."""
        mean, heard, count = inbox["heard"]
        model = optax.tree.where(count > 0, toward(own, mean, heard / total), own)
        if not (mix := self.mix):
            return model
        rows, weights, senders = inbox["rows"]
        if self.attack:
            owners = jnp.where(jnp.arange(len(senders)) < count, senders, attacks.NOBODY)
            rows, owners = _in_front((own["params"], arrival.client), (rows, owners))
            rows = _forged(self.attack, rows, owners, start, arrival.key)

        def of_first(count: int) -> Tree:
            some = jax.tree.map(lambda x: x[:count], (rows, weights / total))
            return called(mix, own["params"], *some) if count else own["params"]

        cases = [functools.partial(of_first, count) for count in self.counts]
        return model | {"params": jax.lax.switch(jnp.array(self.counts).searchsorted(count), cases)}


def _forged(attack: Attack, rows: Tree, owners: jax.Array, start: Tree, key: jax.Array) -> Tree:
    """The rows but the first, which is the peer's. An attacker sees each one less `start`."""
    is_attacker = jnp.isin(owners, np.array(attack.clients, np.int32))
    honest = jnp.where(is_attacker, attacks.NOBODY, owners)
    deltas = jax.tree.map(jnp.subtract, rows, start)

    def forge() -> Tree:
        sent = optax.tree.add(start, attacks.forgery(attack)(deltas, honest, key))
        return jax.vmap(optax.tree.where, (0, None, 0))(is_attacker, sent, rows)

    is_target = is_attacker.any() & ~is_attacker[0]
    return jax.tree.map(lambda x: x[1:], jax.lax.cond(is_target, forge, lambda: rows))


def _in_front(first: Tree, rows: Tree) -> Tree:
    return jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), first, rows)
