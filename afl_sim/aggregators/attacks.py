"""Clients that send what they like, as a wrapper around any rule."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.aggregators.protocol import Aggregator, Arrival, Population, Update
from afl_sim.aggregators.transforms import flip_sign, transformed
from afl_sim.base import errors
from afl_sim.base.records import Record, Tree, conform
from afl_sim.base.tracing import traced

STRENGTHS = {"sign_flip": 1.0, "ipm": 2.0, "alie": 1.5}
NAME = errors.one_of(["label_flip", *STRENGTHS, "mimic"]) | errors.FUNCTION
STRENGTH = errors.number(-3e38, 3e38)
CLIENTS = errors.Accepts(
    "a list of different clients' indices",
    lambda v: (
        isinstance(v, list | tuple | range | np.ndarray)
        and all(map(errors.whole(0, 10**9).test, v))
        and len(set(v)) == len(v)
    ),
)
MAX_SEEN = 200  # by a function, which is compiled for each count
NOBODY = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True, eq=False)
class Attack(Record):
    """What some clients send in place of their updates.

    mu and sigma are the mean and the coordinatewise sample deviation of the honest updates that an
    attacker sees: in sync mode its round's, for which it waits, and otherwise each honest client's
    latest. An attacker that has seen none yet sends its own update. An attack comes before any
    transform, and attackers report their BatchNorm statistics honestly.

    Attributes:
        name: `label_flip` trains on the labels classes - 1 - y. `sign_flip` sends -s times its own
            update, `ipm` -s mu, `alie` mu - s sigma, and `mimic` that of the first honest client.
            Or a function `(honest, key) -> delta`, where each leaf of `honest` has a row for each
            update that is seen, in the order of the clients. A function may see up to 200.
        clients: the attackers' indices.
        strength: s. By default 1 for `sign_flip`, 2 for `ipm` and 1.5 for `alie`.

    Examples:
        >>> def opposite(honest, key):
        ...     return jax.tree.map(lambda rows: -rows.sum(axis=0), honest)
        >>> attack = Attack(opposite, clients=[0, 1])
    """

    name: str | Callable[[Tree, jax.Array], Tree]
    clients: Sequence[int]
    strength: float | None = None

    def __post_init__(self) -> None:
        NAME.check(name=self.name)
        CLIENTS.check(clients=self.clients)
        kind = errors.POSITIVE if self.name == "sign_flip" else STRENGTH
        (kind | errors.NONE).check(strength=self.strength)
        if self.strength is not None and self.name not in STRENGTHS:
            raise errors.ArgumentError("strength", f"is used only by {', '.join(STRENGTHS)}.")


def sees(attack: Attack) -> bool:
    return attack.name not in ("label_flip", "sign_flip")


class AttackedState(NamedTuple):
    rule: Tree
    honest: Tree  # a row for each place of the round, or for each client
    owners: jax.Array  # of those rows


def attacked(rule: Aggregator, attack: Attack, is_sync: bool, places: Any = None) -> Aggregator:
    """The rule, its transforms included, gets the attackers' deltas as if they were honest.

    `places` has each client's within its population, if that is not its index.
    """
    if attack.name == "sign_flip":
        return transformed(rule, flip_sign(attack.clients, _strength(attack)))
    if not sees(attack):
        return rule
    attackers, forge = np.array(attack.clients, np.int32), forgery(attack)

    def init(params: Tree, population: Population) -> AttackedState:
        count = population.buffer_size if is_sync else population.num_clients
        if callable(attack.name) and count > MAX_SEEN:
            problem = f"can see up to {MAX_SEEN} updates as a function, not {count:,}."
            raise errors.ArgumentError("attack.name", problem)
        honest = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), params)
        return AttackedState(rule.init(params, population), honest, jnp.full(count, NOBODY))

    def add(state: AttackedState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        is_attacker, count = (attackers == arrival.client).any(), (state.owners != NOBODY).sum()
        # An attacker writes to a row too, which is simpler, but leaves it without an owner.
        place = arrival.client if places is None else jnp.asarray(places)[arrival.client]
        place = count if is_sync else place
        honest = jax.tree.map(lambda rows, x: rows.at[place].set(x), state.honest, update.delta)
        owners = state.owners.at[place].set(jnp.where(is_attacker, NOBODY, arrival.client))
        key = jax.random.fold_in(arrival.key, NOBODY)
        delta = jax.lax.cond(
            is_attacker & (count > 0), lambda: forge(honest, owners, key), lambda: update.delta
        )
        inner, memory = rule.add(state.rule, memory, update.replace(delta=delta), arrival)
        return AttackedState(inner, honest, owners), memory

    def commit(state: AttackedState, params: Tree, key: jax.Array) -> tuple[Tree, AttackedState]:
        params, inner = rule.commit(state.rule, params, key)
        owners = jnp.full_like(state.owners, NOBODY) if is_sync else state.owners
        return params, AttackedState(inner, state.honest, owners)

    share = rule.share
    shared = share and (lambda state: share(state.rule))
    return rule.replace(init=init, add=add, commit=commit, share=shared)


def _strength(attack: Attack) -> float:
    return STRENGTHS.get(str(attack.name), 0) if attack.strength is None else attack.strength


def forgery(attack: Attack) -> Callable[[Tree, jax.Array, jax.Array], Tree]:
    """`(rows of updates, their honest owners or NOBODY, key) -> what an attacker sends`."""
    name, strength = attack.name, _strength(attack)
    if callable(name):
        return functools.partial(_by_function, name)

    def leaf(rows: jax.Array, owners: jax.Array) -> jax.Array:
        if name == "mimic":
            return rows[owners.argmin()]
        seen = (owners != NOBODY).astype(rows.dtype)
        mean = jnp.tensordot(seen / seen.sum(), rows, 1, precision="highest")
        if name == "ipm":
            return -strength * mean

        def add_square(total: jax.Array, pair: Tree) -> tuple[jax.Array, None]:
            is_seen, row = pair
            return total + is_seen * (row - mean) ** 2, None

        # Row by row, as the squares of all rows would not stay in a CPU's cache.
        squares, _ = jax.lax.scan(add_square, jnp.zeros_like(mean), (seen, rows))
        variance = squares / jnp.maximum(seen.sum() - 1, 1)
        deviation = jnp.sqrt(jnp.where(variance > 0, variance, 1))  # so that its gradient is finite
        return mean - strength * (variance > 0) * deviation

    return lambda honest, owners, key: jax.tree.map(lambda rows: leaf(rows, owners), honest)


def _by_function(function: Any, honest: Tree, owners: jax.Array, key: jax.Array) -> Tree:
    def with_count(count: int) -> Tree:
        with traced("attack.name"):
            delta = function(jax.tree.map(lambda rows: rows[order[:count]], honest), key)
        like = jax.tree.map(lambda rows: rows[0], honest)
        return conform("The attack", (delta,), delta=like)[0]

    order = jnp.argsort(owners)
    cases = [functools.partial(with_count, count + 1) for count in range(len(owners))]
    return jax.lax.switch((owners != NOBODY).sum() - 1, cases)
