"""Numbers that a rule's `init` puts into its state, as `optax.inject_hyperparams` does a rate.

A state remembers what `init` gave. When it goes on under a rule whose `init` gives something else,
each number that is still what it was is a setting, and takes the new value. One that has changed
since has been learnt, or edited by hand, and stays.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.aggregators import Aggregator, Population
from afl_sim.base.records import Tree, as_arrays, host, is_key
from afl_sim.core import SERVER, Sparse, Spec, State

GROUP = "initial"  # of a node that no link reaches
_MAX_SIZE = 1024  # larger arrays are models and tables


def handing_over(spec: Spec, rule: Aggregator, population: Population) -> Spec:
    @functools.cache
    def initial() -> Sparse:
        """By their paths. They are found for a model of zeros, so that no copy of one counts."""
        with jax.default_device(host()), jax.ensure_compile_time_eval():  # to outlast a trace
            state = as_arrays(rule.init(optax.tree.zeros_like(spec.model["params"]), population))
        leaves = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
        small = {name: x for name, x in leaves.items() if 0 < x.size <= _MAX_SIZE and not is_key(x)}
        return Sparse({"aggregator": small})

    def start(state: State) -> State:
        return spec.start(state.replace(nodes=state.nodes | {GROUP: initial()}))

    def adopt(state: State) -> State:
        if state.nodes[GROUP] is initial():
            return spec.adopt(state)
        old, new = state.nodes[GROUP].default["aggregator"], initial().default["aggregator"]

        def leaf(path: Tree, value: jax.Array) -> jax.Array:
            if (name := jax.tree_util.keystr(path)) not in old or name not in new:
                return value
            if np.array_equal(old[name], new[name]):  # as far as is known before a trace runs
                return value
            return jnp.where((value == old[name]).all(), new[name].astype(value.dtype), value)

        aggregator = jax.tree.map_with_path(leaf, state.server["aggregator"])
        state = state.changed(SERVER, 0, {"aggregator": aggregator})
        return spec.adopt(state.replace(nodes=state.nodes | {GROUP: initial()}))

    return spec.replace(start=start, adopt=adopt)
