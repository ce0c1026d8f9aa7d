"""Server optimizers as their papers define them. optax's own correct for bias; these do not."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.base.records import Tree

SecondMoment = Callable[[jax.Array, jax.Array], jax.Array]  # (v, g^2) -> v


class Moments(NamedTuple):
    m: Tree
    v: Tree
    peak: Tree  # of v, for AMSGrad


class CorrectedMoments(NamedTuple):
    rounds: jax.Array
    moments: Tree


def adam_moment(b2: float) -> SecondMoment:
    return lambda v, square: b2 * v + (1 - b2) * square


def yogi_moment(b2: float) -> SecondMoment:
    return lambda v, square: v - (1 - b2) * square * jnp.sign(v - square)


def adaptive(
    learning_rate: float, b1: float, eps: float, moment: SecondMoment, *, amsgrad: bool = False
) -> optax.GradientTransformation:
    """m = b1 m + (1 - b1) g; v = moment(v, g^2); x -= learning_rate * m / (sqrt(v) + eps).

    v starts at eps^2. With `amsgrad` it starts at 0, and the step uses its largest value so far.
    """

    def init(params: Tree) -> Tree:
        zeros = optax.tree.zeros_like(params)
        if amsgrad:
            return Moments(zeros, zeros, zeros)
        return Moments(zeros, optax.tree.full_like(params, eps**2), None)

    def update(gradient: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        m, v, peak = state
        m = optax.tree.update_moment(gradient, m, b1, 1)
        v = jax.tree.map(lambda v, g: moment(v, g * g), v, gradient)
        peak = jax.tree.map(jnp.maximum, peak, v) if amsgrad else None
        step = jax.tree.map(lambda m, v: m / (_root(v) + eps), m, peak if amsgrad else v)
        return optax.tree.scale(-learning_rate, step), Moments(m, v, peak)

    return optax.GradientTransformation(init, update)


def divide_by_staleness(threshold: float) -> optax.GradientTransformationExtraArgs:
    """Divides the step by the buffer's largest staleness, once that passes `threshold`."""

    def update(updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        delay = jnp.where(extra["max_staleness"] > threshold, extra["max_staleness"], 1)
        return optax.tree.scale(1 / delay, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def corrected_amsgrad(
    learning_rate: float, b1: float, b2: float, eps: float
) -> optax.GradientTransformation:
    """As in PyTorch: the largest v so far is found first, and corrected for bias afterwards."""
    inner = adaptive(1.0, b1, eps, adam_moment(b2), amsgrad=True)

    def update(gradient: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        count, moments = state.rounds + 1, Moments._make(inner.update(gradient, state.moments)[1])
        m = optax.tree.bias_correction(moments.m, b1, count)
        peak = optax.tree.bias_correction(moments.peak, b2, count)
        step = jax.tree.map(lambda m, v: -learning_rate * m / (_root(v) + eps), m, peak)
        return step, CorrectedMoments(count, moments)

    return optax.GradientTransformation(
        lambda params: CorrectedMoments(jnp.int32(0), inner.init(params)), update
    )


def _root(v: jax.Array) -> jax.Array:
    """With a slope of 0 at 0, where a parameter that never moves would make a gradient NaN."""
    return jnp.where(v == 0, 0, jnp.sqrt(jnp.where(v == 0, 1, v)))
