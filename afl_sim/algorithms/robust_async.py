"""Against attackers in async mode, where a fast one could fill a buffer."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators import Aggregator, Arrival, Population, Update, reducers
from afl_sim.algorithms.parallel_sgd import AT_EVERY_ARRIVAL, ONE_STEP
from afl_sim.algorithms.protocol import Algorithm, ServerRate, with_defaults
from afl_sim.base import errors
from afl_sim.base.declarations import ROUND_SIZE, checked
from afl_sim.base.records import Tree
from afl_sim.clients.client import Client

_ZENO_RENEWAL = 10  # arrivals


@with_defaults(AT_EVERY_ARRIVAL)
@checked
def latest_median(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    weighted: Annotated[bool, errors.BOOLEAN] = True,
) -> Algorithm:
    """x += eta * each coordinate's median of all clients' latest deltas (Dahan and Levy 2024).

    The paper's workers send momenta with a correction and query an average of the models. Ours
    train as the client says.

    Args:
        weighted: each client counts as often as it has arrived, as in the paper, which assumes that
            attackers send under half of all updates. Otherwise each counts once.
    """

    def add(table: Tree, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        (rows, counts), row = table, arrival.client
        rows = jax.tree.map(lambda old, x: old.at[row].set(x), rows, reducers.bounded(update.delta))
        return (rows, counts.at[row].set(counts[row] * weighted + 1)), memory

    def commit(table: Tree, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        step = reducers.weighted_median(*table)
        return optax.tree.add_scale(params, server_learning_rate, step), table

    return Algorithm(client, Aggregator(_table, add, commit))


@with_defaults(ONE_STEP | {"schedule.policy": "basgd"})
@checked
def basgd(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    groups: Annotated[int | None, errors.COUNT, ROUND_SIZE] = None,
) -> Algorithm:
    """x += eta * each coordinate's median of the mean deltas of G groups (Yang and Li 2021).

    Client i is in group i mod G, and the policy `basgd` ends a round when no group is empty. The
    paper also deals the groups anew when one stalls, and we do not.

    Args:
        groups: G, by default 5. A config takes `schedule.buffer_size` or, with f attackers, 2f + 1.
    """
    count = groups or 5

    def add(table: Tree, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        (means, sizes), group = table, arrival.client % count

        def leaf(rows: jax.Array, delta: jax.Array) -> jax.Array:
            return rows.at[group].add((delta - rows[group]) / (sizes[group] + 1))

        means = jax.tree.map(leaf, means, reducers.bounded(update.delta))
        return (means, sizes.at[group].add(1)), memory

    def commit(table: Tree, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        step = reducers.weighted_median(table[0], table[1] > 0)
        params = optax.tree.add_scale(params, server_learning_rate, step)
        return params, optax.tree.zeros_like(table)

    return Algorithm(client, Aggregator(functools.partial(_table, size=count), add, commit))


def _table(params: Tree, population: Population, size: int | None = None) -> Tree:
    """Empty rows and their counts. By default, each client has one."""
    size = size or population.num_clients
    rows = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), params)
    return rows, jnp.zeros(size, jnp.int32)


class _Zeno(NamedTuple):
    step: Tree
    model: Tree
    gradient: Tree  # v
    arrivals: jax.Array


@with_defaults(AT_EVERY_ARRIVAL | {"data.server_examples": 100})
@checked
def zeno(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    penalty: Annotated[float, errors.NON_NEGATIVE] = 0.001,
    tolerance: Annotated[float, errors.NON_NEGATIVE] = 0.0,
) -> Algorithm:
    """x -= eta gamma h if gamma v.h - rho norm(g)^2 + gamma eps >= 0 (Zeno++, Xie et al. 2020).

    g is -delta / gamma, and h is g at the length of v. v is the gradient on all of the server's
    examples, renewed every 10 arrivals; the authors draw a batch of them. As in their code, the
    penalty is on g and not on h. A rejected update still makes a version.

    Args:
        penalty: rho.
        tolerance: eps.
    """

    def init(params: Tree, population: Population) -> _Zeno:
        step, gradient = (optax.tree.zeros_like(params) for _ in range(2))
        return _Zeno(step, params, gradient, jnp.int32(0))

    def add(state: _Zeno, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        if update.server_gradient is None:
            raise errors.InputError("zeno needs examples on the server: set data.server_examples.")
        is_due, rate = state.arrivals % _ZENO_RENEWAL == 0, update.learning_rate
        v = jax.lax.cond(is_due, update.server_gradient, lambda _: state.gradient, state.model)
        g = reducers.bounded(optax.tree.scale(-1 / jnp.where(rate > 0, rate, 1), update.delta))
        square = optax.tree.vdot(g, g)
        h = optax.tree.scale(optax.tree.norm(v) / jnp.sqrt(jnp.where(square > 0, square, 1)), g)
        passes = rate * (optax.tree.vdot(v, h) + tolerance) >= penalty * square
        step = optax.tree.add_scale(state.step, -rate * passes, h)
        return _Zeno(step, state.model, v, state.arrivals + 1), memory

    def commit(state: _Zeno, params: Tree, key: jax.Array) -> tuple[Tree, _Zeno]:
        params = optax.tree.add_scale(params, server_learning_rate, state.step)
        return params, state._replace(step=optax.tree.zeros_like(params), model=params)

    return Algorithm(client, Aggregator(init, add, commit))
