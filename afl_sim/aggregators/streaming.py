"""Rules that fold each update in as it arrives, so that the buffer is the size of one model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators.protocol import Aggregator, Arrival, Population, Update
from afl_sim.aggregators.staleness import Weight
from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.base.tracing import traced

_WEIGHT = "The weight (algorithm.staleness_weight)"
DIVISOR = errors.one_of(["weights", "buffer", "clients"]) | errors.POSITIVE
_OPTIMIZER = errors.Accepts(
    "an optax optimizer, such as optax.sgd(1.0)",
    lambda value: isinstance(value, optax.GradientTransformation),
)


@jax.tree_util.register_static
class _DividedBy(str):
    """Part of a state's structure, so that a mean with another divisor cannot take it over."""


class MeanState(NamedTuple):
    total: Tree
    divisor: jax.Array
    max_staleness: jax.Array
    optimizer: Tree
    divided_by: _DividedBy


class MixingState(NamedTuple):
    share: jax.Array
    trained: Tree


def mean(
    optimizer: optax.GradientTransformation | None = None,
    *,
    divisor: str | float,
    weight: Weight | None = None,
) -> Aggregator:
    """D = sum(weight * delta) / divisor over the buffer; `optimizer` takes -D as its gradient.

    Args:
        optimizer: by default x += D. One that takes extra arguments gets `max_staleness`, the
            largest in the buffer.
        divisor: `weights` (their sum), `buffer` (the round's number of updates), `clients` (N), or
            a number.
        weight: `arrival -> weight`. By default 1.

    Examples:
        >>> rule = mean(optax.adam(0.01), divisor="weights", weight=lambda arrival: arrival.size)
    """
    DIVISOR.check(divisor=divisor)
    (_OPTIMIZER | errors.NONE).check(optimizer=optimizer)
    server = optax.with_extra_args_support(optimizer or optax.sgd(1.0))

    def init(params: Tree, population: Population) -> MeanState:
        named = {"weights": 0, "buffer": population.buffer_size, "clients": population.num_clients}
        is_traced = isinstance(divisor, jax.core.Tracer)
        kind = _DividedBy(divisor if isinstance(divisor, str) else is_traced or float(divisor))
        if kind == "buffer" and population.rounds_vary:
            kind = _DividedBy("count")
        fixed = jnp.asarray(named.get(kind, 0) if isinstance(divisor, str) else divisor, float)
        zeros = optax.tree.zeros_like(params)
        return MeanState(zeros, fixed, jnp.int32(0), server.init(params), kind)

    def add(state: MeanState, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        with traced(_WEIGHT):
            factor = jnp.asarray(weight(arrival) if weight else 1, float)
        increase = factor if state.divided_by == "weights" else int(state.divided_by == "count")
        return state._replace(
            total=optax.tree.add_scale(state.total, factor, update.delta),
            divisor=state.divisor + increase,
            max_staleness=jnp.maximum(state.max_staleness, arrival.staleness),
        ), memory

    def commit(state: MeanState, params: Tree, key: jax.Array) -> tuple[Tree, MeanState]:
        gradient = jax.tree.map(lambda s: (-s / state.divisor).astype(s.dtype), state.total)
        updates, moments = server.update(
            gradient, state.optimizer, params, max_staleness=state.max_staleness
        )
        fixed = jnp.zeros(()) if state.divided_by in ("weights", "count") else state.divisor
        zeros = optax.tree.zeros_like(params)
        cleared = MeanState(zeros, fixed, jnp.int32(0), moments, state.divided_by)
        return optax.apply_updates(params, updates), cleared

    return Aggregator(init, add, commit)


def mixing(weight: Weight) -> Aggregator:
    """x = (1 - a) x + a z at every arrival, where a = weight(arrival) and z = start + delta.

    Args:
        weight: `arrival -> a`, such as one of `staleness`. The buffer must hold one update.
    """

    def init(params: Tree, population: Population) -> Tree:
        if population.buffer_size != 1:
            raise errors.InputError(
                "FedAsync mixes every arrival into the model at once, so schedule.buffer_size "
                f"(or sample_size) must be 1, not {population.buffer_size}."
            )
        return MixingState(jnp.zeros(()), params)

    def add(state: Tree, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        with traced(_WEIGHT):
            share = jnp.asarray(weight(arrival), float)
        return MixingState(share, optax.tree.add(update.start, update.delta)), memory

    def commit(state: Tree, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        share, trained = state
        params = optax.tree.add_scale(params, share, optax.tree.sub(trained, params))
        return params, MixingState(jnp.zeros(()), trained)

    return Aggregator(init, add, commit)
