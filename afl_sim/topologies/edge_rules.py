"""One aggregator for all edges, each of which has a population of its own."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.aggregators import Aggregator, Arrival, Population, Update
from afl_sim.aggregators.transforms import split_transforms, transformed
from afl_sim.base.records import Tree, as_arrays, conform


def counting_from_0(rule: Aggregator, places: np.ndarray) -> Aggregator:
    """The rule gets each client's place at its edge. Its transforms still get the client."""
    inner, layers = split_transforms(rule)

    def add(state: Tree, memory: Tree, update: Update, arrival: Arrival) -> tuple[Tree, Tree]:
        client = jnp.asarray(places)[arrival.client]
        return inner.add(state, memory, update, arrival.replace(client=client))

    local = inner.replace(add=add)
    for transforms in reversed(layers):
        local = transformed(local, *transforms)
    return local


def of_any_size(rule: Aggregator, params: Tree, populations: Sequence[Population]) -> Aggregator:
    """Nodes of one group have one shape, but a rule's state may have a row for each client.

    Then each edge has a state of every shape that occurs, and uses its own.
    """

    def shape(population: Population) -> Any:
        state = jax.eval_shape(lambda x: as_arrays(rule.init(x, population)), params)
        return jax.tree.structure(state), *jax.tree.leaves(state)

    by_size = {(each.num_clients, each.buffer_size): each for each in populations}
    shapes = {size: shape(each) for size, each in by_size.items()}
    examples = {shapes[size]: each for size, each in by_size.items()}
    if len(examples) == 1:
        return rule

    def init(params: Tree, population: Population) -> Tree:
        ours = shapes[population.num_clients, population.buffer_size]
        states = [rule.init(params, each) for each in (examples | {ours: population}).values()]
        return list(examples).index(ours), states

    def by_kind(state: Tree, call: Any) -> tuple[Tree, Tree]:
        """`call` gives a state, and something else."""

        def branch(kind: int) -> tuple[Tree, Tree]:
            states = list(state[1])
            changed, other = call(states[kind])
            (states[kind],) = conform("The aggregator", (changed,), state=states[kind])
            return (state[0], states), other

        branches = [lambda kind=kind: branch(kind) for kind in range(len(examples))]
        return jax.lax.switch(state[0], branches)

    def add(state: Tree, *rest: Any) -> tuple[Tree, Tree]:
        return by_kind(state, lambda ours: rule.add(ours, *rest))

    def commit(state: Tree, *rest: Any) -> tuple[Tree, Tree]:
        return by_kind(state, lambda ours: rule.commit(ours, *rest)[::-1])[::-1]

    def share(state: Tree) -> Tree:
        return by_kind(state, lambda ours: (ours, rule.share and rule.share(ours)))[1]

    return rule.replace(init=init, add=add, commit=commit, share=rule.share and share)
