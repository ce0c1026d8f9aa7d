"""Rules that remember something of each client, and so undo the bias towards fast ones."""

from typing import Any, NamedTuple

import jax
import optax

from afl_sim.aggregators.protocol import Aggregator, Arrival, Population, Update
from afl_sim.aggregators.streaming import MeanState, mean
from afl_sim.base import errors
from afl_sim.base.records import Tree


class CachedMeanState(NamedTuple):
    inner: MeanState
    cached_sum: Tree  # of all clients' latest deltas, before the round
    num_clients: Any


class ControlVariatesState(NamedTuple):
    inner: Tree
    mean_variate: Tree
    share: Any  # 1 / N


def model_average() -> Aggregator:
    """x is the mean over all N clients of y_i, each one's latest model (at first version 0)."""
    inner = mean(divisor="clients")

    def add(state: Tree, latest: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        trained = optax.tree.add(update.start, update.delta)
        change = update.replace(delta=optax.tree.sub(trained, latest))
        return inner.add(state, None, change, arrival)[0], trained

    return inner.replace(add=add, init_memory=lambda params: params)


def cached_mean(
    optimizer: optax.GradientTransformation | None = None, *, divisor: str | float
) -> Aggregator:
    """D = h + sum(delta - h_i) / divisor; `optimizer` takes -D as its gradient.

    h_i is client i's latest delta (at first 0), refreshed at each arrival, and h is their mean
    over all N before the round. `optimizer` and `divisor` are as in `mean`.
    """
    inner = mean(optimizer, divisor=divisor)

    def init(params: Tree, population: Population) -> Tree:
        cached, clients = optax.tree.zeros_like(params), float(population.num_clients)
        return CachedMeanState(inner.init(params, population), cached, clients)

    def add(state: CachedMeanState, latest: Tree, update: Update, arrival: Arrival) -> Tree:
        change = update.replace(delta=optax.tree.sub(update.delta, latest))
        return state._replace(inner=inner.add(state.inner, None, change, arrival)[0]), update.delta

    def commit(state: CachedMeanState, params: Tree, key: jax.Array) -> Tree:
        buffer, cached, clients = state
        total = optax.tree.add_scale(buffer.total, buffer.divisor / clients, cached)
        params, cleared = inner.commit(buffer._replace(total=total), params, key)
        return params, CachedMeanState(cleared, optax.tree.add(cached, buffer.total), clients)

    return Aggregator(init, add, commit, init_memory=optax.tree.zeros_like)


def control_variates(inner: Aggregator) -> Aggregator:
    """Keeps SCAFFOLD's c_i as memory and shares their mean c; `inner` moves the model.

    At an arrival c_i += -c - delta / (steps * lr), with the c of the job's start version.
    """
    if inner.init_memory or inner.share:
        raise errors.ArgumentError("inner", "must not have memory or shared state of its own.")

    def init(params: Tree, population: Population) -> Tree:
        zeros, share = optax.tree.zeros_like(params), 1 / population.num_clients
        return ControlVariatesState(inner.init(params, population), zeros, share)

    def add(state: Tree, variate: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        buffer, mean_variate, share = state
        gradient = optax.tree.scale(-1 / (update.steps * update.learning_rate), update.delta)
        change = optax.tree.sub(gradient, update.shared)
        # A job at a rate of 0, as at the start of a warm-up, tells nothing of the gradient.
        change = optax.tree.where(update.learning_rate > 0, change, optax.tree.zeros_like(change))
        buffer, _ = inner.add(buffer, None, update, arrival)
        mean_variate = optax.tree.add_scale(mean_variate, share, change)
        return ControlVariatesState(buffer, mean_variate, share), optax.tree.add(variate, change)

    def commit(state: Tree, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        params, buffer = inner.commit(state.inner, params, key)
        return params, state._replace(inner=buffer)

    rule = inner.replace(init=init, add=add, commit=commit, init_memory=optax.tree.zeros_like)
    return rule.replace(share=lambda state: state.mean_variate)
