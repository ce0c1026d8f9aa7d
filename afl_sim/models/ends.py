"""What a model's trace shows: whether it takes ids, and whether it gives probabilities."""

from collections.abc import Callable
from typing import Any

import jax

from afl_sim.base import tracing
from afl_sim.base.records import Tree

_ID, _RANGE, _CONSTANT, _OTHER = "id", "range", "constant", "other"
# Operations after which ids are still ids, as long as their other operands are constants.
_KEEPING = (
    "add sub mul div rem max min clamp abs neg floor round eq ne lt le gt ge and or not select_n "
    "convert_element_type copy reshape squeeze transpose slice dynamic_slice rev pad concatenate "
    "broadcast_in_dim split stack unstack stop_gradient"
)


def looks_up(function: Callable[..., Any], x: Any, constants: Tree, others: Tree) -> bool:
    """Whether `function`, of these arguments, indexes a table by `x` or encodes it one-hot."""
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

    kinds = [_ID, *[_CONSTANT] * len(jax.tree.leaves(constants))]
    kinds += [_OTHER] * len(jax.tree.leaves(others))
    tracing.propagate(jax.make_jaxpr(function)(x, constants, others), kinds, follow, _CONSTANT)
    return bool(found)


def gives_probabilities(jaxpr: Any) -> bool:
    """Whether it ends in a sigmoid or a softmax."""

    def follow(equation: Any, inputs: list[str]) -> str:
        name = equation.primitive.name
        if name in ("reshape", "squeeze", "slice", "convert_element_type"):
            return inputs[0]
        return "logistic" if name == "div" and inputs[0] == "exp" else str(name)

    return tracing.propagate(jaxpr, [""] * len(jaxpr.invars), follow, "")[:1] == ["logistic"]
