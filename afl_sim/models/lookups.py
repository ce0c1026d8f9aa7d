"""Whether a model takes its inputs for ids, which must then not be scaled."""

from collections.abc import Callable
from typing import Any

import jax

from afl_sim.base import tracing
from afl_sim.base.records import Tree

_ID, _RANGE, _CONSTANT, _OTHER = "id", "range", "constant", "other"
# Operations after which ids are still ids, as long as their other operands are constants.
_KEEPING = (
    "add sub max min clamp rem convert_element_type copy reshape squeeze transpose slice rev pad "
    "dynamic_slice concatenate broadcast_in_dim split stack unstack select_n stop_gradient"
)


def looks_up(function: Callable[[Any, Tree], Any], x: jax.ShapeDtypeStruct, rest: Tree) -> bool:
    """Whether `function(x, rest)` indexes a table by the values of `x`, or encodes them one-hot."""
    found = []

    def follow(equation: Any, inputs: list[str]) -> str:
        name = equation.primitive.name
        if (name == "gather" and inputs[1] == _ID) or (name == "eq" and {*inputs} == {_ID, _RANGE}):
            found.append(name)
        if name == "iota":
            return _RANGE
        kinds = set(
            inputs[1:] if name == "select_n" else inputs[:1] if name == "gather" else inputs
        )
        if _ID in kinds and kinds <= {_ID, _RANGE, _CONSTANT}:
            return _ID if name in (*_KEEPING.split(), "gather") else _OTHER
        return _OTHER if _OTHER in kinds else _RANGE if _RANGE in kinds else _CONSTANT

    jaxpr = jax.make_jaxpr(function)(x, rest)
    tracing.propagate(jaxpr, [_ID] + [_OTHER] * len(jax.tree.leaves(rest)), follow, _CONSTANT)
    return bool(found)
