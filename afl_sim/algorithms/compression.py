"""Clients that compress what they send."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim import aggregators
from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.aggregators.transforms import Transform, chain, quantize
from afl_sim.algorithms.protocol import Algorithm, ServerRate
from afl_sim.base import errors
from afl_sim.base.declarations import checked
from afl_sim.base.records import Tree
from afl_sim.base.traffic import effect_of, in_turn, of_model
from afl_sim.clients.client import Client, LocalStep

Bits = Annotated[int | None, errors.whole(1, 16)]


class QafelState(NamedTuple):
    inner: Tree
    hidden: Tree


def error_feedback(client: Client, *compressors: Transform) -> Client:
    """v = e + delta; the client sends C(v) and keeps e = v - C(v). C is `compressors` in turn.

    The state is `{"error": e, "own": s}`, where s is the state of the given `client`. C has
    to contract, so `quantize(1)` is refused.

    Examples:
        >>> from afl_sim.aggregators.transforms import quantize, top_k
        >>> client = error_feedback(Client(), top_k(0.1), quantize(4))
    """

    def init_state(params: Tree) -> Tree:
        if effect_of(*compressors)(of_model(params, 0)).value_bytes == 1 / 8:
            raise errors.InputError(
                "algorithm.error_feedback needs quantize with at least 2 bits: one bit does not "
                "contract, so the error that a client keeps diverges."
            )
        return optax.tree.zeros_like(params)

    def finish(params: Tree, error: Tree, local: LocalStep) -> tuple[Tree, Tree]:
        wanted = optax.tree.add(error, local.delta)
        sent = _compress(chain(*compressors), wanted, local)
        return sent, optax.tree.sub(wanted, sent)

    effect = effect_of(*compressors)
    return client.wrap("error", init_state=init_state, finish=finish, traffic=effect, nest=True)


@checked
def qafel(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    client_bits: Bits = 8,
    server_bits: Bits = 8,
) -> Algorithm:
    """Jobs start from a hidden model m. x += eta * sum(Qc(delta)) / B; m += Qs(x - m).

    The method is that of Ortega and Jafarkhani 2023.

    Args:
        client_bits: Qc is `quantize` with this many bits for a value, or exact for None.
        server_bits: the same for Qs, from 2 on. The method needs a Qs that contracts, and the
            largest error of b bits is up to 2 / (2^b - 1) times the largest value.
    """
    if server_bits == 1:
        problem = "must be at least 2: one bit does not contract, so the hidden model diverges."
        raise errors.ArgumentError("server_bits", problem)
    up, down = (quantize(bits) if bits else chain() for bits in (client_bits, server_bits))
    return compressed_both_ways(client, up, down, server_learning_rate)


def compressed_both_ways(client: Client, up: Transform, down: Transform, eta: float) -> Algorithm:
    """`qafel` with any compressors."""

    def begin(params: Tree, state: Tree, local: LocalStep) -> Tree:
        if local.shared is None:
            raise errors.InputError("qafel's client needs qafel's aggregator.")
        return local.shared

    def finish(params: Tree, state: Tree, local: LocalStep) -> tuple[Tree, Tree]:
        delta = optax.tree.add(local.delta, optax.tree.sub(local.start, local.shared))
        return _compress(up, delta, local), state

    # A job gets the hidden model in place of the server's, and not beside it.
    effect = in_turn(lambda traffic: traffic.replace(shared_bytes=0), effect_of(up))
    rule = aggregators.mean(optax.sgd(eta), divisor="buffer")
    client = client.wrap("qafel", begin=begin, finish=finish, traffic=effect)
    return Algorithm(client, _with_hidden_model(rule, down))


def _with_hidden_model(inner: Aggregator, compress: Transform) -> Aggregator:
    def init(params: Tree, population: Population) -> QafelState:
        return QafelState(inner.init(params, population), params)

    def add(state: QafelState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        buffer, memory = inner.add(state.inner, memory, update, arrival)
        return state._replace(inner=buffer), memory

    def commit(state: QafelState, params: Tree, key: jax.Array) -> tuple[Tree, QafelState]:
        (inner_key, key), zero = jax.random.split(key), jnp.int32(0)
        params, buffer = inner.commit(state.inner, params, inner_key)
        change = optax.tree.sub(params, state.hidden)
        sent = compress(change, Arrival(zero - 1, zero, zero, zero, key))
        return params, QafelState(buffer, optax.tree.add(state.hidden, sent))

    return Aggregator(init, add, commit, share=lambda state: state.hidden)


def _compress(compress: Transform, delta: Tree, local: LocalStep) -> Tree:
    """A client cannot know when its update will arrive, so time and staleness are given as 0."""
    arrival = Arrival(local.client, jnp.int32(0), local.size, local.version, local.key)
    return compress(delta, arrival)
