"""Changes to an update before the rule sees it: functions `(delta, arrival) -> delta`."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from afl_sim.aggregators.protocol import Aggregator, Arrival, Update
from afl_sim.base import errors
from afl_sim.base.records import Tree, conform
from afl_sim.base.tracing import traced
from afl_sim.base.traffic import Compressor, Traffic, effect_of, in_turn

__all__ = ["chain", "clip", "flip_sign", "gaussian_noise", "quantize", "top_k"]

Transform = Callable[[Tree, Arrival], Tree]


def transformed(aggregator: Aggregator, *transforms: Transform) -> Aggregator:
    """Gives `aggregator` each delta after `transforms`, which run in order with their own keys.

    Examples:
        >>> from afl_sim.aggregators import mean
        >>> rule = transformed(mean(divisor="buffer"), clip(1.0), gaussian_noise(0.01))
    """
    effect = in_turn(effect_of(*transforms), aggregator.traffic)
    return aggregator.replace(add=_TransformedAdd(aggregator.add, transforms), traffic=effect)


@dataclasses.dataclass(frozen=True)
class _TransformedAdd:
    add: Callable[..., tuple[Tree, Tree]]
    transforms: tuple[Transform, ...]

    def __call__(self, state: Tree, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        delta, (*keys, last) = update.delta, jax.random.split(arrival.key, len(self.transforms) + 1)
        for transform, key in zip(self.transforms, keys, strict=True):
            with traced("algorithm.transform"):
                changed = transform(delta, arrival.replace(key=key))
            (delta,) = conform("A transform", (changed,), delta=delta)
        return self.add(state, memory, update.replace(delta=delta), arrival.replace(key=last))


def split_transforms(rule: Aggregator) -> tuple[Aggregator, list[tuple[Transform, ...]]]:
    """Undoes each `transformed` around a rule, and gives their transforms, outermost first."""
    if not isinstance(rule.add, _TransformedAdd):
        return rule, []
    inner, rest = split_transforms(rule.replace(add=rule.add.add))
    return inner, [rule.add.transforms, *rest]


def chain(*transforms: Transform) -> Transform:
    """One transform that applies `transforms` in order, each with its own key."""

    def chained(delta: Tree, arrival: Arrival) -> Tree:
        keys = jax.random.split(arrival.key, len(transforms))
        for transform, key in zip(transforms, keys, strict=True):
            changed = transform(delta, arrival.replace(key=key))
            (delta,) = conform("A transform", (changed,), delta=delta)
        return delta

    return Compressor(effect_of(*transforms), chained)


def clip(max_norm: float) -> Transform:
    """Scales a delta down to an L2 norm of `max_norm` over all parameters."""
    errors.POSITIVE.check(max_norm=max_norm)
    scale = _flat(lambda x, arrival: x * (max_norm / jnp.maximum(jnp.linalg.norm(x), max_norm)))
    return Compressor(in_turn(), scale)


def gaussian_noise(std: float) -> Transform:
    """Adds normal noise of that `std` to each value. For an epsilon, use `afl.Privacy`."""
    errors.NON_NEGATIVE.check(std=std)
    add = _flat(lambda x, arrival: x + std * jax.random.normal(arrival.key, x.shape, x.dtype))
    return Compressor(Traffic.dense, add)


def top_k(fraction: float) -> Transform:
    """Keeps that `fraction` of the coordinates, rounded up: those of the largest magnitude."""
    errors.FRACTION.check(fraction=fraction)

    def keep(x: jax.Array, arrival: Arrival) -> jax.Array:
        _, kept = jax.lax.top_k(jnp.abs(x), _count_kept(fraction, len(x)))
        return jnp.zeros_like(x).at[kept].set(x[kept])

    def sparse(traffic: Traffic) -> Traffic:
        kept = min(traffic.values, _count_kept(fraction, traffic.model_values))
        return traffic.replace(values=kept, index_bytes=4)

    return Compressor(sparse, _flat(keep))


def _count_kept(fraction: float, size: int) -> int:
    return max(1, math.ceil(fraction * size - 1e-9))


def quantize(bits: int) -> Transform:
    """Rounds at random, without bias, to 2^bits even levels from the least to the largest value.

    Zeros stay zeros, so that a sparse update stays sparse. `bits` is from 1 to 16.
    """
    errors.whole(1, 16).check(bits=bits)

    def round_off(x: jax.Array, arrival: Arrival) -> jax.Array:
        low, gap = x.min(), jnp.ptp(x) / (2**bits - 1)
        place = (x - low) / jnp.where(gap > 0, gap, 1)
        level = jnp.floor(place + jax.random.uniform(arrival.key, x.shape, x.dtype))
        return jnp.where(x == 0, 0, low + gap * jnp.minimum(level, 2**bits - 1))

    def narrow(traffic: Traffic) -> Traffic:
        return traffic.replace(value_bytes=bits / 8, header_bytes=8)

    return Compressor(narrow, _flat(round_off))


def flip_sign(clients: Iterable[int], scale: float = 1.0) -> Transform:
    """An attack: the `clients` with those indices send minus `scale` times their delta."""
    errors.POSITIVE.check(scale=scale)
    attackers = np.fromiter(clients, np.int32)

    def flip(delta: Tree, arrival: Arrival) -> Tree:
        is_attacker = (attackers == arrival.client).any()
        return optax.tree.scale(jnp.where(is_attacker, -1.0 * scale, 1.0), delta)

    return Compressor(in_turn(), flip)


def _flat(function: Callable[[jax.Array, Arrival], jax.Array]) -> Transform:
    def transform(delta: Tree, arrival: Arrival) -> Tree:
        vector, unravel = ravel_pytree(delta)
        return unravel(function(vector, arrival))

    return transform
