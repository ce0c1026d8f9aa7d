"""What a model's trace shows: whether it takes ids, and whether it gives probabilities."""

from collections.abc import Callable
from typing import Any

import jax

from afl_sim.base import tracing
from afl_sim.base.records import Tree

_ID, _RANGE, _CONSTANT, _OTHER = "id", "range", "constant", "other"
# Operations after which ids are still ids, as long as their other operands are constants.
_KEEPING = (
    "add sub mul div rem max min clamp abs neg floor round select_n "
    "convert_element_type copy reshape squeeze transpose slice dynamic_slice rev pad concatenate "
    "broadcast_in_dim split stack unstack stop_gradient"
)
_PASSING = "reshape squeeze slice transpose convert_element_type copy clamp"
_MIXING = "add div reduce_sum reduce_max reduce_min broadcast_in_dim concatenate stack"
_LINEAR = "add add_any sub neg mul div reduce_sum broadcast_in_dim concatenate dynamic_slice"


def converts(function: Callable[..., Any], x: Any, constants: Tree, others: Tree) -> bool:
    """Whether `function` turns floats `x` into integers or one-hot rows, or the reverse."""
    found, is_float = [], x.dtype.kind == "f"

    def follow(equation: Any, inputs: list[str]) -> str:
        name = equation.primitive.name
        is_cast = name == "convert_element_type" and inputs == [_ID]
        if (is_cast and equation.params["new_dtype"].kind in ("iu" if is_float else "f")) or (
            is_float and name == "eq" and {*inputs} == {_ID, _RANGE}
        ):
            found.append(name)
        if name == "iota":
            return _RANGE
        if name == "select_n":
            inputs = inputs[1:]
        kinds = set(inputs[:1] if name == "gather" else inputs)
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
        if name in _PASSING.split() or (name in ("min", "max") and _CONSTANT in inputs):
            return next((kind for kind in inputs if kind != _CONSTANT), _CONSTANT)
        if name == "add" and {*inputs} == {_CONSTANT, "exp"}:
            return "1 + exp"
        is_mixed = name in _MIXING.split() and {*inputs} <= {"logistic", _CONSTANT}
        if is_mixed and inputs[0] == "logistic":
            return "logistic"
        is_ratio = name == "div" and (inputs[0] == "exp" or inputs == [_CONSTANT, "1 + exp"])
        return "logistic" if is_ratio else str(name)

    kinds = tracing.propagate(jaxpr, [_OTHER] * len(jaxpr.invars), follow, _CONSTANT)
    return kinds[:1] == ["logistic"]


def is_unbounded(jaxpr: Any) -> bool:
    """Whether it ends in a linear layer, and not in a function that limits its range."""

    def follow(equation: Any, inputs: list[str]) -> str:
        name = equation.primitive.name
        if name in ("dot_general", "conv_general_dilated"):
            return "linear"
        keeps = name in (*_LINEAR.split(), *_PASSING.removesuffix(" clamp").split())
        return "linear" if keeps and "linear" in inputs else _OTHER

    return tracing.propagate(jaxpr, [_OTHER] * len(jaxpr.invars), follow, _CONSTANT) == ["linear"]
