"""Finds losses and metrics that pair every example's output with every other's label.

`outputs - y` with shapes (n, 1) and (n,) gives (n, n). Its mean is a number like any other, and
the model learns the mean label. So the function is traced with a batch size that no other axis is
likely to have, and each operation is checked for operands whose batch axes cross.
"""

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from afl_sim.base import errors, tracing
from afl_sim.base.records import Tree
from afl_sim.data.dataset import Batch

_log = logging.getLogger(__name__)
_MARKER = 1013
_MODEL = ""  # among the sources, which are otherwise keys of the batch
_PAIRING = "add sub mul div rem pow max min eq ne lt le gt ge and or xor atan2 select_n"
_KEEPING = "convert_element_type neg abs sign not exp log sqrt square integer_pow copy"

Shape = tuple[int, ...]


class _Value(NamedTuple):
    sources: frozenset[str] = frozenset()
    varies: Shape | None = None  # its shape, with 1 for each axis along which it only repeats
    written: Shape | None = None  # its shape before it was broadcast


class _Pairing(NamedTuple):
    operation: str
    shapes: tuple[Shape, Shape]
    crossed: bool  # otherwise several outputs meet one label, or one output several


def check(name: str, function: Callable[[Tree, Batch], Any], model: Tree, batch: Batch) -> None:
    """Refuses or warns of such a pairing in `function(model, batch)`, given their shapes."""
    size = len(next(iter(batch.values())))
    marked = {k: jax.ShapeDtypeStruct((_MARKER, *x.shape[1:]), x.dtype) for k, x in batch.items()}

    def trace() -> Any:
        return jax.make_jaxpr(lambda *arguments: function(*arguments))(model, marked)

    try:
        jaxpr = trace()
    except Exception as error:
        jax.eval_shape(function, model, batch)  # a plain fault, which this raises for what it is
        _log.warning(
            "%s works on batches of %d, but not of other sizes. Does an axis of that length meet "
            "the batch's by chance? JAX says: %s",
            *(name, size, str(error).partition("\n")[0]),
        )
        return
    sources = [_MODEL] * len(jax.tree.leaves(model)) + sorted(marked)
    found: list[_Pairing] = []
    inputs = [_Value(frozenset([source])) for source in sources]
    tracing.propagate(jaxpr, inputs, functools.partial(_follow, found=found), _Value())
    if not found:
        return
    pairing = max(found, key=lambda pairing: pairing.crossed)
    first, second = (tuple(size if n == _MARKER else n for n in s) for s in pairing.shapes)
    problem = f"{name} broadcasts the shape {first} against {second}"
    if not pairing.crossed:
        _log.warning("%s, so the outputs and labels differ in number. Is that meant?", problem)
        return
    problem += ", which pairs each example with every other one's label or weight"
    if pairing.operation == "select_n" or _promotes_ranks(trace):
        raise errors.InputError(
            f"{problem}. Give both one shape, as with outputs[:, 0]. If all pairs are meant, "
            "write both axes out, as in outputs[:, None] - y[None, :]."
        )
    _log.warning("%s. Is that meant?", problem)


def _follow(equation: Any, inputs: list[_Value], found: list[_Pairing]) -> _Value:
    name, sources = equation.primitive.name, frozenset[str]().union(*(x.sources for x in inputs))
    if name != "broadcast_in_dim" and name not in f"{_PAIRING} {_KEEPING}".split():
        return _Value(sources)
    shape, operands = equation.outvars[0].aval.shape, []
    for atom, value in zip(equation.invars, inputs, strict=True):
        dims = atom.aval.shape
        known = value.varies is not None and len(value.varies) == len(dims)
        operands.append(value if known else _Value(value.sources, dims, dims))
    if name == "broadcast_in_dim":
        axes = equation.params["broadcast_dimensions"]
        sizes = dict(zip(axes, operands[0].varies or (), strict=True))
        varies = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        return _Value(sources, varies, operands[0].written)
    operands = [value for value in operands if value.varies]
    for first in operands:
        found += filter(None, (_pairing(name, first, second) for second in operands))
    varies = tuple(map(max, zip(*(value.varies or () for value in operands), strict=True)))
    return _Value(sources, varies, operands[0].written if len(operands) == 1 else varies)


def _pairing(operation: str, output: _Value, label: _Value) -> _Pairing | None:
    ours, other = output.varies or (), label.varies or ()
    related = _MODEL in output.sources and output.sources != label.sources
    if not related or _MARKER not in ours or _MARKER not in other:
        return None
    sizes, shapes = set(zip(ours, other, strict=True)), (output.written or (), label.written or ())
    if {(_MARKER, 1), (1, _MARKER)} <= sizes:
        return _Pairing(operation, shapes, True)
    uneven = any(a != b and _MARKER not in (a, b) for a, b in sizes)
    if uneven and operation == "sub" and label.sources == {"y"} and "y" not in output.sources:
        return _Pairing(operation, shapes, False)
    return None


def _promotes_ranks(trace: Callable[[], object]) -> bool:
    """Whether NumPy's rules, and not the author, gave one of two batches a further axis."""
    with (
        warnings.catch_warnings(record=True) as caught,
        jax.numpy_rank_promotion("warn"),
        jax.disable_jit(),  # a cached trace would not warn again
    ):
        warnings.simplefilter("always")
        try:
            trace()
        except Exception:
            return True
    return any(str(warning.message).count(str(_MARKER)) > 1 for warning in caught)
