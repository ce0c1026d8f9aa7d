"""Clipping and noise around a rule that sums."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.base.records import Tree
from afl_sim.privacy.settings import CORRELATIONS, Privacy
from afl_sim.privacy.sums import Sum, public_part, replace_leaves, sums, weight_of


class Round(NamedTuple):
    """What the accountant is told. After a commit, it describes that round."""

    arrivals: jax.Array
    clipped: jax.Array
    clients: jax.Array  # a row for each place in the buffer
    weights: jax.Array


class PrivateState(NamedTuple):
    inner: Tree
    noise: list[jax.Array]  # for each leaf of the sum, the buffers that correlate its noise
    round: Round
    is_open: jax.Array
    secret: jax.Array | None  # the noise's key, unless `privacy.seed` stands for it


def with_secret(state: Tree, entropy: Callable[[], bytes]) -> Tree:
    """For the state of any rule. The key is no constant of any kernel, as those are cached."""
    if not isinstance(state, PrivateState) or state.secret is None:
        return state
    return state._replace(secret=jnp.frombuffer(entropy(), jnp.uint32, len(state.secret)))


def _tied_to(totals: list[jax.Array], key: jax.Array) -> jax.Array:
    """A key that depends on every bit of the sums, so that two branches of a state share no noise.

    With the same noise, the difference of their models would be the exact difference of the sums.
    """
    for total in totals:
        words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(total), jnp.uint32).ravel()
        keys = jax.vmap(jax.random.fold_in)(jax.random.split(key, len(words)), words)
        digest = jax.random.key_data(keys).sum(axis=0, dtype=jnp.uint32)
        key = functools.reduce(jax.random.fold_in, digest, key)
    return key


def private(rule: Aggregator, found: Sum, privacy: Privacy) -> Aggregator:
    """Noise is z * clip * y, with y = g - sum(w S) and then S = theta S + y, for a normal g."""
    decays, scales = CORRELATIONS[privacy.noise]
    deviation = (privacy.noise_multiplier or 0.0) * privacy.clip

    def init(params: Tree, population: Population) -> PrivateState:
        inner, size = rule.init(params, population), population.buffer_size
        buffers = [
            jnp.zeros((len(decays), *jnp.shape(x)), x.dtype)
            for x in map(jnp.asarray, sums(found, inner))
        ]
        blank = Round(jnp.int32(0), jnp.int32(0), jnp.zeros(size, jnp.int32), jnp.zeros(size))
        secret = jnp.zeros(4, jnp.uint32) if privacy.seed is None else None
        return PrivateState(inner, buffers, blank, jnp.bool_(False), secret)

    def add(state: PrivateState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        norm, own = optax.tree.norm(update.delta), state.round
        delta = optax.tree.scale(privacy.clip / jnp.maximum(norm, privacy.clip), update.delta)
        count = own.arrivals * state.is_open
        update, arrival = public_part(update), public_part(arrival)
        weight = weight_of(rule, found, state.inner, update, arrival)
        own = Round(
            count + 1,
            own.clipped * state.is_open + (norm > privacy.clip),
            own.clients.at[count].set(arrival.client),
            own.weights.at[count].set(weight),
        )
        inner, _ = rule.add(state.inner, None, update.replace(delta=delta), arrival)
        return state._replace(inner=inner, round=own, is_open=jnp.bool_(True)), memory

    def commit(state: PrivateState, params: Tree, key: jax.Array) -> tuple[Tree, PrivateState]:
        words = filter(None, [privacy.seed]) if state.secret is None else state.secret
        hidden, count = functools.reduce(jax.random.fold_in, words, key), 1 + len(found.places)
        if state.secret is not None:
            hidden = _tied_to(sums(found, state.inner), hidden)
        key, keys = jax.random.split(key, count)[0], jax.random.split(hidden, count)[1:]
        noisy, buffers = [], []
        for total, past, own_key in zip(sums(found, state.inner), state.noise, keys, strict=True):
            w, theta = (
                jnp.asarray(x, total.dtype).reshape(-1, *[1] * total.ndim) for x in (scales, decays)
            )
            noise = jax.random.normal(own_key, total.shape, total.dtype) - (w * past).sum(axis=0)
            noisy.append(total + deviation * noise)
            buffers.append(theta * past + noise)
        params, inner = rule.commit(replace_leaves(state.inner, found.places, noisy), params, key)
        return params, state._replace(inner=inner, noise=buffers, is_open=jnp.bool_(False))

    share = rule.share
    return Aggregator(init, add, commit, share=share and (lambda state: share(state.inner)))
