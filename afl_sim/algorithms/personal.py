"""Clients that keep a model, or a part of one, to themselves."""

import logging
from typing import Annotated

import jax
import optax

from afl_sim import aggregators
from afl_sim.algorithms.averaging import fedavg
from afl_sim.algorithms.protocol import Algorithm, Pull, ServerRate
from afl_sim.base import errors
from afl_sim.base.declarations import OF_CLIENT, checked
from afl_sim.base.records import Tree, names_of
from afl_sim.clients.client import Client, LocalStep
from afl_sim.models.layer_order import Layer

_log = logging.getLogger(__name__)

Weighting = Annotated[str, errors.one_of(["size", "equal"])]
_LAYERS = errors.Accepts(
    "names of layers, separated by commas", lambda v: isinstance(v, str) and v.strip(" ,") != ""
)


@checked
def ditto(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    mu: Pull = 1.0,
    weighting: Weighting = "size",
) -> Algorithm:
    """`fedavg`, and on the same batches v -= lr (gradient(v) + mu (v - start)) (Li et al. 2021).

    v is the client's personal model. It starts as version 0, and takes plain SGD without weight
    decay. The authors' code can also draw clients by size, which is `schedule.sampling=size`.

    Args:
        mu: how strongly v is pulled to the shared model. At 0 each client learns alone.
        weighting: of the updates: by `size` as in PFLlib, or `equal` as in the authors' code.
    """

    def update_state(params: Tree, v: Tree, local: LocalStep) -> Tree:
        pulled = optax.tree.add_scale(local.gradient(v), mu, optax.tree.sub(v, local.start))
        return optax.tree.add_scale(v, -local.learning_rate, pulled)

    client = client.wrap(
        "ditto",
        init_state=lambda params: params,
        update_state=update_state,
        personal=lambda params, v: v,
        cost=2,
    )
    return _averaged(client, server_learning_rate, weighting)


@checked
def fedper(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    local_layers: Annotated[str | None, _LAYERS, OF_CLIENT] = None,
) -> Algorithm:
    """`fedavg` in which the last layer stays with each client (Arivazhagan et al. 2019).

    `local_layers` names others to keep, such as `head,blocks/2`, with all that they contain.
    """

    def for_layers(layers: list[Layer]) -> Client:
        kept = _named(layers, local_layers) if local_layers else layers[-1:]
        if len(kept) == len(layers):
            raise errors.InputError("fedper would leave no layer to share. Try model.name=mlp.")
        return _keeping_layers(client, layers, kept)

    return fedavg(client.replace(for_layers=for_layers), server_learning_rate=server_learning_rate)


@checked
def fedbn(
    client: Client, *, server_learning_rate: ServerRate = 1.0, weighting: Weighting = "size"
) -> Algorithm:
    """`fedavg` with BatchNorm's parameters and statistics left at each client (Li et al. 2021).

    Args:
        weighting: of the updates: by `size` as in PFLlib, or `equal` as in the authors' code.
    """

    def for_layers(layers: list[Layer]) -> Client:
        if not (norms := [layer for layer in layers if layer.is_batch_norm]):
            raise errors.InputError("fedbn needs a model with a BatchNorm that has parameters.")
        return _keeping_layers(client, layers, norms).replace(keeps_stats=True)

    return _averaged(client.replace(for_layers=for_layers), server_learning_rate, weighting)


def local(client: Client) -> Algorithm:
    """The baseline without federation: each client trains a model of its own, and sends nothing.

    A round ends when the schedule's would, and has a job of every client. So each model has had as
    many jobs in a row as a federated one, however rarely the schedule would choose its client.
    """
    alone = client.wrap(
        "local",
        init_state=lambda params: params,
        begin=lambda params, model, local: model,
        finish=lambda params, model, local: (optax.tree.zeros_like(params), params),
        personal=lambda params, model: model,
        traffic=lambda traffic: traffic.without(traffic.leaves),
    )
    return fedavg(alone.replace(keeps_stats=True)).replace(baseline="local")


def centralized(client: Client) -> Algorithm:
    """The baseline with all training examples in one place, and the usual test examples.

    A round ends when the schedule's would, and has the steps of B jobs, or `epochs` passes over
    all examples. There is one client, so nothing is stale.
    """
    if client.personal or client.keeps_stats or client.for_layers:
        raise errors.InputError("centralized trains one model, so no client can have its own.")
    return fedavg(client).replace(baseline="centralized")


def _averaged(client: Client, learning_rate: float, weighting: str) -> Algorithm:
    if weighting == "size":
        return fedavg(client, server_learning_rate=learning_rate)
    return Algorithm(client, aggregators.mean(optax.sgd(learning_rate), divisor="weights"))


def _named(layers: list[Layer], names: str) -> list[Layer]:
    """Those that have one of the names, which are separated by commas, in their path."""
    found: set[Layer] = set()
    for name in filter(None, map(str.strip, names.replace(".", "/").split(","))):
        if not (matches := {layer for layer in layers if f"/{name}/" in f"/{layer.name}/"}):
            known = ", ".join(layer.name for layer in layers)
            raise errors.InputError(
                f"local_layers names {name!r}, but the layers are {known:.300}."
            )
        found |= matches
    return [layer for layer in layers if layer in found]


def _keeping_layers(client: Client, all_layers: list[Layer], kept: list[Layer]) -> Client:
    """Their part of each update is 0."""
    _log.info("Each client keeps %s.", ", ".join(layer.name for layer in kept))
    names = [name for layer in kept for name in layer.params]

    def kept_part(params: Tree) -> dict[str, jax.Array]:
        leaves = dict(zip(names_of(params), jax.tree.leaves(params), strict=True))
        return {name: leaves[name] for name in names}

    def merged(params: Tree, state: dict[str, jax.Array]) -> Tree:
        leaves, structure = jax.tree.flatten(params)
        return jax.tree.unflatten(structure, list(map(state.get, names_of(params), leaves)))

    def finish(params: Tree, state: Tree, local: LocalStep) -> tuple[Tree, Tree]:
        return merged(local.delta, optax.tree.zeros_like(state)), kept_part(params)

    return (client.for_layers(all_layers) if client.for_layers else client).wrap(
        "layers",
        init_state=kept_part,
        begin=lambda params, state, local: merged(params, state),
        finish=finish,
        personal=merged,
        traffic=lambda traffic: traffic.without(names),
    )
