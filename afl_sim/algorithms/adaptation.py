"""A shared model that is trained to be a good start for each client's own."""

from collections.abc import Callable
from typing import Annotated

import jax
import optax

from afl_sim.algorithms.averaging import fedavg
from afl_sim.algorithms.protocol import Algorithm, Pull, ServerRate
from afl_sim.base import errors
from afl_sim.base.declarations import OF_CLIENT, checked
from afl_sim.base.records import Tree
from afl_sim.base.traffic import in_turn
from afl_sim.clients.client import Client, LocalStep, Rule


@checked
def per_fedavg(
    client: Client, *, server_learning_rate: ServerRate = 1.0, alpha: Pull = 0.01
) -> Algorithm:
    """`fedavg` on the gradient of a second batch at z - alpha g: first order (Fallah et al. 2020).

    A client is scored after one step of alpha from the version that it last started from.

    Args:
        alpha: the rate of that step.
    """

    def ahead(gradient: Tree, params: Tree, local: LocalStep) -> Tree:
        return local.gradient(optax.tree.add_scale(params, -alpha, gradient), local.key)

    def adapt(params: Tree, personal: Tree, local: LocalStep) -> tuple[Tree, Tree]:
        gradient = local.gradient(local.start, local.key)
        return local.delta, optax.tree.add_scale(local.start, -alpha, gradient)

    client = client.wrap(
        "per_fedavg",
        init_state=lambda params: params,
        rule=_replacing(client, ahead),
        finish=adapt,
        personal=lambda params, personal: personal,
        traffic=in_turn(),
        cost=2,
    )
    return fedavg(client, server_learning_rate=server_learning_rate)


@checked
def pfedme(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    mu: Pull = 15.0,
    inner_steps: Annotated[int, errors.COUNT, OF_CLIENT] = 5,
    inner_rate: Annotated[float, errors.POSITIVE, OF_CLIENT] = 0.05,
) -> Algorithm:
    """`fedavg` on mu (z - v), where v minimises f(v) + mu |v - z|^2 / 2 (Dinh et al. 2020).

    f is the loss on the step's batch, and v the client's personal model.

    Args:
        mu: how strongly v is pulled to z, which the paper calls lambda.
        inner_steps: the gradient steps that find v. They start from the job's last v.
        inner_rate: their rate.
    """

    def solve(params: Tree, v: Tree, local: LocalStep) -> Tree:
        def step(_: int, v: Tree) -> Tree:
            pulled = optax.tree.add_scale(local.gradient(v), mu, optax.tree.sub(v, params))
            return optax.tree.add_scale(v, -inner_rate, pulled)

        return jax.lax.fori_loop(0, inner_steps, step, optax.tree.where(local.step > 0, v, params))

    def pull(gradient: Tree, params: Tree, local: LocalStep) -> Tree:
        return optax.tree.scale(mu, optax.tree.sub(params, solve(params, local.state, local)))

    client = client.wrap(
        "pfedme",
        init_state=lambda params: params,
        rule=_replacing(client, pull),
        update_state=solve,
        personal=lambda params, v: v,
        cost=inner_steps,
    )
    return fedavg(client, server_learning_rate=server_learning_rate)


def _replacing(client: Client, rule: Rule) -> Callable[..., Tree]:
    """The rule takes the plain gradient's place. What the client's own has added to that stays."""

    def beside(gradient: Tree, params: Tree, local: LocalStep) -> Tree:
        plain = local.gradient(params)
        return optax.tree.add(rule(plain, params, local), optax.tree.sub(gradient, plain))

    return beside if client.rule else rule
