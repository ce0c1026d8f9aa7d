"""Edge servers under a cloud, from the specs of two stars."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.base.records import Tree, toward
from afl_sim.core import CLIENTS, SERVER, Job, Link, Node, Result, Round, Rule, Spec, State, Worker
from afl_sim.timing.trees import CLOSE, DOWN, EDGES, UP

SILENT = Worker(lambda job, progress: Result({}))  # its rule reads the sender itself


def under_a_cloud(
    edge: Spec,
    cloud: Spec,
    first_nodes: Callable[[Node], list[Node]],
    sizes: np.ndarray,
    keeps: Any,
) -> Spec:
    """An edge is the server of the first star, and a client of the second.

    Its node also has its `base`, which is its parameters after the last reply, and the sum and the
    count of the losses that are `unreported`.

    Args:
        first_nodes: from the first model to the entries in which each edge starts otherwise.
        sizes: each edge's number of examples.
        keeps: the share of its own model that an edge keeps at a reply.
    """
    at_edge, at_cloud = edge.links[CLIENTS].rule, cloud.links[CLIENTS].rule

    def init(model: Node) -> dict[str, Node]:
        below, above = edge.init(model), cloud.init(model)
        more = {"base": model["params"], "unreported": jnp.zeros(2)}
        return {
            SERVER: above[SERVER] | {"model": below[SERVER]["model"]},
            EDGES: below[SERVER] | more | {"memory": above[CLIENTS]["memory"]},
            CLIENTS: below[CLIENTS],
        }

    def start(state: State) -> State:
        for index, node in enumerate(first_nodes(state.server["model"])):
            state = state.changed(EDGES, index, edge.placed(node))
        return state

    def end_round(node: Node, round: Round) -> Node:
        return at_edge.commit(node, round) | {"unreported": node["unreported"] + node["loss"]}

    def report(job: Job, progress: None) -> Result:
        (total, count), sent = job.node["unreported"], job.start
        message = {
            "delta": optax.tree.sub(sent["params"], job.node["base"]),
            "stats": sent["stats"],
        }
        message |= {"steps": jnp.int32(1), "learning_rate": jnp.ones(())}
        return Result(message | {"loss": total / jnp.maximum(count, 1)})

    def take(server: Node, node: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        job = job._replace(start={"params": node["base"], "shared": None})
        changes, of_edge = at_cloud.add(server, node, message, job)
        losses = {"loss": server["loss"] + node["unreported"]}
        return changes | losses, of_edge | {"unreported": jnp.zeros_like(node["unreported"])}

    def commit(server: Node, round: Round) -> Node:
        changes = at_cloud.commit(server, round)
        # All versions have one structure, although the cloud shares nothing.
        return changes | {"model": changes["model"] | {"shared": server["model"]["shared"]}}

    def adopt(node: Node, server: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        model = {name: job.start[name] for name in ("params", "stats")}
        if keeps is not None:
            model = toward(model, {name: node["model"][name] for name in model}, keeps)
        return {"model": node["model"] | model, "base": model["params"]}, {}

    rule, of_cloud = (
        at_edge.replace(commit=end_round),
        Rule(take, commit, arrivals=at_cloud.arrivals),
    )
    links = {
        CLIENTS: edge.links[CLIENTS].replace(receivers=EDGES, rule=rule),
        UP: Link(EDGES, SERVER, Worker(report, ("base", "unreported")), of_cloud, sizes),
        DOWN: Link(SERVER, EDGES, SILENT, Rule(adopt)),
    }
    if edge.schedule.traits.rounds_vary:
        links[CLOSE] = Link(SERVER, EDGES, SILENT, rule.replace(add=lambda *_: ({}, {})))
    return edge.replace(init=init, start=start, links=links)
