"""Clients that each train a part of a version: one of its models, or some of its units."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.algorithms.protocol import MODELS, Algorithm, ServerRate, message_of
from afl_sim.base import errors
from afl_sim.base.declarations import checked
from afl_sim.base.records import Tree
from afl_sim.base.traffic import in_turn
from afl_sim.clients.client import Client, LocalStep
from afl_sim.models.widths import WIDTHS


class PartsState(NamedTuple):
    total: Tree
    sizes: Tree  # of the clients that have trained each weight


@checked
def ifca(
    client: Client, *, server_learning_rate: ServerRate = 1.0, models: Annotated[int, MODELS] = 2
) -> Algorithm:
    """A client trains the model with its lowest loss, and is scored with it (Ghosh et al. 2020).

    Each model moves as in `fedavg`, by the updates of those who chose it.

    Args:
        models: their number. With one this is `fedavg`.
    """
    ours = message_of(client, "ifca")

    def pick(stack: Tree, index: Any) -> Tree:
        return jax.tree.map(lambda rows: rows[index], stack)

    def begin(stack: Tree, choice: Any, local: LocalStep) -> Tree:
        losses = [local.mean(lambda seen: seen.loss, pick(stack, k)) for k in range(models)]
        return pick(stack, jnp.array(losses).argmin())

    def finish(params: Tree, choice: Any, local: LocalStep) -> tuple[Tree, Any]:
        distance = jax.vmap(lambda model: optax.tree.norm(optax.tree.sub(model, local.start)))
        return local.delta, distance(local.models).argmin()

    def mask(update: Update) -> Tree:
        chosen = jnp.arange(models) == ours(update.message)
        return jax.tree.map(lambda x: chosen.reshape(-1, *[1] * x.ndim), update.delta)

    hooks: Any = {"begin": begin, "finish": finish, "send": lambda params, k, local: k}
    client = client.wrap("ifca", init_state=lambda _: 0, personal=pick, traffic=in_turn(), **hooks)
    client = client.replace(keeps_stats=client.keeps_stats or models > 1)
    return Algorithm(client, _mean_of_holders(mask, server_learning_rate), models=models)


@checked
def heterofl(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    widths: Annotated[Sequence[float], WIDTHS] = (1.0, 0.5, 0.25),
    rolling: Annotated[bool, errors.BOOLEAN] = False,
) -> Algorithm:
    """A client of width r trains the first ceil(r K) of each layer's K units (Diao et al. 2021).

    Their outputs are divided by r in training. Each weight moves as in `fedavg`, by the updates of
    those who hold it. We keep the model's own normalisation, where the paper has a static
    BatchNorm, and do not mask a client's loss.

    Args:
        widths: each goes to an equal share of the clients, and the narrowest to the slowest.
        rolling: a client's units move on by one in each round: FedRolex (Alam et al. 2022).
    """
    rule = _mean_of_holders(lambda update: update.mask, server_learning_rate)
    return Algorithm(client, rule, widths=tuple(widths), rolling=rolling)


def _mean_of_holders(mask: Callable[[Update], Tree], rate: float) -> Aggregator:
    def init(params: Tree, population: Population) -> PartsState:
        return PartsState(optax.tree.zeros_like(params), optax.tree.zeros_like(params))

    def add(state: PartsState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        sizes = jax.tree.map(lambda held: held * arrival.size, mask(update))
        total = jax.tree.map(lambda x, n, delta: x + n * delta, state.total, sizes, update.delta)
        return PartsState(total, optax.tree.add(state.sizes, sizes)), memory

    def commit(state: PartsState, params: Tree, key: jax.Array) -> tuple[Tree, PartsState]:
        params = jax.tree.map(lambda x, total, n: x + rate * total / n.clip(1), params, *state)
        return params, optax.tree.zeros_like(state)

    return Aggregator(init, add, commit)
