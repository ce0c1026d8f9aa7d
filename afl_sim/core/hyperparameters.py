"""Numbers that a rule's `init` puts into its state, as `optax.inject_hyperparams` does a rate.

A state remembers what `init` gave. When it goes on under a rule whose `init` gives something else,
each number that is still what it was is a setting, and takes the new value. One that has changed
since has been learnt, or edited by hand, and stays.
"""

import jax
import jax.numpy as jnp
import optax

from afl_sim.base.records import Tree, as_arrays, is_key
from afl_sim.core.state import State
from afl_sim.core.step import Step

_MAX_SIZE = 1024  # larger arrays are models and tables


def of_rule(step: Step, params: Tree) -> dict[str, jax.Array]:
    """By their paths. They are found for a model of zeros, so that no copy of a model counts."""
    with jax.ensure_compile_time_eval():  # they may be kept beyond a trace
        state = as_arrays(step.rule.init(optax.tree.zeros_like(params), step.population))
    leaves = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
    return {name: x for name, x in leaves.items() if 0 < x.size <= _MAX_SIZE and not is_key(x)}


def handed_over(state: State, new: dict[str, jax.Array]) -> State:
    if (old := state.hyperparameters) is new:
        return state

    def leaf(path: Tree, value: jax.Array) -> jax.Array:
        if (name := jax.tree_util.keystr(path)) not in old or name not in new:
            return value
        return jnp.where((value == old[name]).all(), new[name].astype(value.dtype), value)

    return state.replace(
        aggregator=jax.tree.map_with_path(leaf, state.aggregator), hyperparameters=new
    )
