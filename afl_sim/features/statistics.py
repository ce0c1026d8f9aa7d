"""A model's untrained state, such as BatchNorm's, as a second message whose rule is a mean."""

import jax
import jax.numpy as jnp
import optax

from afl_sim.base.records import Tree
from afl_sim.core import CLIENTS, SERVER, Job, Node, Round, Spec


def with_statistics(spec: Spec) -> Spec:
    """The server's `stats_mean` is the mean of the round's, weighted by the clients' sizes."""
    rule = spec.links[CLIENTS].rule

    def cleared(server: Node) -> Node:
        return {"stats_mean": optax.tree.zeros_like(server["model"]["stats"]), "stats_weight": 0.0}

    def add(server: Node, client: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        def average(mean: jax.Array, new: jax.Array) -> jax.Array:
            # A running mean stays within what clients report: a variance cannot turn negative.
            new = jnp.asarray(new, mean.dtype)
            if not jnp.issubdtype(mean.dtype, jnp.inexact):
                return new
            moved = mean + (new - mean) * jnp.asarray(job.ids.size / size, mean.dtype)
            return jnp.where(new == mean, mean, moved)  # a constant may be infinite

        changes, of_client = rule.add(server, client, message, job)
        size = server["stats_weight"] + job.ids.size
        mean = jax.tree.map(average, server["stats_mean"], message["stats"])
        return changes | {"stats_mean": mean, "stats_weight": size}, of_client

    def commit(server: Node, round: Round) -> Node:
        changes = rule.commit(server, round)
        model = (server | changes)["model"]
        stats = optax.tree.where(server["stats_weight"] > 0, server["stats_mean"], model["stats"])
        return changes | cleared(server) | {"model": model | {"stats": stats}}

    spec = spec.with_link(rule=rule.replace(add=add, commit=commit))
    return spec.with_entries(SERVER, lambda nodes: cleared(nodes[SERVER]))
