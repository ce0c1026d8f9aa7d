"""A model's untrained state, such as BatchNorm's, as a second message whose rule is a mean."""

import optax

from afl_sim.base.records import Tree, toward
from afl_sim.core import CLIENTS, SERVER, Job, Node, Round, Spec


def with_statistics(spec: Spec) -> Spec:
    """The server's `stats_mean` is the mean of the round's, weighted by the clients' sizes."""
    rule = spec.links[CLIENTS].rule

    def cleared(server: Node) -> Node:
        return {"stats_mean": optax.tree.zeros_like(server["model"]["stats"]), "stats_weight": 0.0}

    def add(server: Node, client: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        changes, of_client = rule.add(server, client, message, job)
        size = server["stats_weight"] + job.ids.size
        mean = toward(server["stats_mean"], message["stats"], job.ids.size / size)
        return changes | {"stats_mean": mean, "stats_weight": size}, of_client

    def commit(server: Node, round: Round) -> Node:
        changes = rule.commit(server, round)
        model = (server | changes)["model"]
        stats = optax.tree.where(server["stats_weight"] > 0, server["stats_mean"], model["stats"])
        return changes | cleared(server) | {"model": model | {"stats": stats}}

    spec = spec.with_link(rule=rule.replace(add=add, commit=commit))
    return spec.with_entries(SERVER, lambda nodes: cleared(nodes[SERVER]))
