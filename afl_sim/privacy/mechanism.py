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
from afl_sim.privacy.sums import Sum, public_part, replace_leaves, sums


class PrivateState(NamedTuple):
    inner: Tree
    noise: list[jax.Array]  # for each leaf of the sum, the buffers that correlate its noise
    clipped: jax.Array  # how many of the open round's updates were, and of how many
    last_clipped: jax.Array  # the same for the last round
    secret: jax.Array | None  # the noise's key, unless `privacy.seed` stands for it


def with_secret(state: PrivateState, entropy: Callable[[], bytes]) -> PrivateState:
    """The key is no constant of any kernel, as those are cached."""
    if state.secret is None:
        return state
    return state._replace(secret=state.secret + jnp.frombuffer(entropy(), jnp.uint32, 4))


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
        inner, zeros = rule.init(params, population), jnp.zeros(2, jnp.int32)
        totals = map(jnp.asarray, sums(found, inner))
        buffers = [jnp.zeros((len(decays), *x.shape), x.dtype) for x in totals]
        secret = jnp.zeros(4, jnp.uint32) if privacy.seed is None else None
        return PrivateState(inner, buffers, zeros, zeros, secret)

    def add(state: PrivateState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        norm = optax.tree.norm(update.delta)
        delta = optax.tree.scale(privacy.clip / jnp.maximum(norm, privacy.clip), update.delta)
        update = public_part(update).replace(delta=delta)
        inner, _ = rule.add(state.inner, None, update, public_part(arrival))
        clipped = state.clipped + jnp.array([norm > privacy.clip, 1], jnp.int32)
        return state._replace(inner=inner, clipped=clipped), memory

    def commit(state: PrivateState, params: Tree, key: jax.Array) -> tuple[Tree, PrivateState]:
        words = filter(None, [privacy.seed]) if state.secret is None else state.secret
        hidden, count = functools.reduce(jax.random.fold_in, words, key), 1 + len(found.places)
        if state.secret is not None:
            hidden = _tied_to(sums(found, state.inner), hidden)
        key, keys = jax.random.split(key, count)[0], jax.random.split(hidden, count)[1:]
        noisy, buffers = [], []
        for total, past, leaf_key in zip(sums(found, state.inner), state.noise, keys, strict=True):
            column = (-1, *[1] * total.ndim)
            w, theta = (jnp.asarray(x, total.dtype).reshape(column) for x in (scales, decays))
            noise = jax.random.normal(leaf_key, total.shape, total.dtype) - (w * past).sum(axis=0)
            noisy.append(total + deviation * noise)
            buffers.append(theta * past + noise)
        params, inner = rule.commit(replace_leaves(state.inner, found.places, noisy), params, key)
        cleared = jnp.zeros_like(state.clipped)
        return params, PrivateState(inner, buffers, cleared, state.clipped, state.secret)

    share = rule.share
    return Aggregator(init, add, commit, share=share and (lambda state: share(state.inner)))
