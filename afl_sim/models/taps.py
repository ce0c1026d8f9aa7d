"""Reads a model's outputs and features off the trace of its loss, so that one pass gives all.

The trace is the one form that NNX, Linen, PyTorch and a bare task have in common. Where it shows
no single last layer, nothing is guessed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from afl_sim.base.records import Tree, names_of
from afl_sim.rewrites import interpreter

OUTPUTS, FEATURES = "outputs", "features"
_PRODUCTS = "dot_general", "conv_general_dilated"
_HIDDEN = -1  # a layer inside a loop or the like, whose input cannot be taken out


def marked(outputs: Any) -> Any:
    """The same, named so that `Tap` finds them."""

    def leaf(path: Any, x: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return (
            checkpoint_name(x, f"{OUTPUTS}/{name}".rstrip("/")) if isinstance(x, jax.Array) else x
        )

    return jax.tree.map_with_path(leaf, outputs)


class _Source(NamedTuple):
    """What a value is computed from."""

    has_examples: bool = False
    weights: frozenset[str] = frozenset()  # the paths of parameters, if it has no examples
    layers: frozenset[int] = frozenset()  # the last ones before it
    is_product: bool = False  # it comes straight from a layer, as an adapter's inner rows do
    is_learnt: bool = False  # it depends on a trained parameter


class _Layer(NamedTuple):
    input: Any
    weights: frozenset[str]
    source: _Source


class Tap:
    """Evaluates `function((params, frozen), batch)`, with any named values `replaced`."""

    def __init__(
        self, function: Callable[..., Any], weights: Tree, batch: Tree, replaced: Mapping[str, Any]
    ) -> None:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(weights, batch)
        self._replaced, self._size = replaced, len(jax.tree.leaves(batch)[0])
        self._layers: list[_Layer] = []
        self._named: dict[str, tuple[Any, _Source]] = {}
        sources = [
            _Source(weights=frozenset([name]), is_learnt=is_learnt)
            for tree, is_learnt in zip(weights, (True, False), strict=True)
            for name in names_of(tree)
        ]
        sources += [_Source(has_examples=True)] * len(jax.tree.leaves(batch))
        given = list(zip(jax.tree.leaves((weights, batch)), sources, strict=True))
        values = [value for value, _ in self._run(jaxpr, given)]
        self.result = jax.tree.unflatten(jax.tree.structure(shapes), values)

    def outputs(self) -> Any:
        """One array, several by their names, or None."""
        if OUTPUTS in self._named:
            return self._named[OUTPUTS][0]
        several = {k: x for k, (x, _) in self._named.items() if k.startswith(f"{OUTPUTS}/")}
        return {name.partition("/")[2]: x for name, x in several.items()} or None

    def features(self, layer: str | None) -> tuple[Any, bool]:
        """A row for each example, or None, and whether they depend on a trained parameter."""
        found = self._taking_features(layer)
        return (self._by_example(found.input), found.source.is_learnt) if found else (None, False)

    def _taking_features(self, layer: str | None) -> _Layer | None:
        """The first with `layer` in a path, or else the last."""
        if layer:
            part = layer.replace(".", "/")
            found = (x for x in self._layers if any(part in k.replace(".", "/") for k in x.weights))
            return next(found, None)
        if FEATURES in self._named:
            value, source = self._named[FEATURES]
            return _Layer(value, frozenset(), source)
        ends = [source for name, (_, source) in self._named.items() if name.startswith(OUTPUTS)]
        places = frozenset[int]().union(*(source.layers for source in ends))
        last = [] if _HIDDEN in places else [self._layers[place] for place in places]
        last = [x for x in last if not x.source.is_product] or last
        return last[0] if len({id(x.input) for x in last}) == 1 else None

    def _by_example(self, rows: Any) -> Any:
        """PyTorch flattens the positions of a sequence into the batch."""
        if rows is None or rows.ndim < 2 or len(rows) % self._size:
            return None
        return rows if len(rows) == self._size else rows.reshape(self._size, -1, *rows.shape[1:])

    def _run(self, jaxpr: Any, given: Sequence[tuple[Any, _Source]]) -> list[tuple[Any, _Source]]:
        constants = zip(jaxpr.constvars, jaxpr.consts, strict=True)
        known = {atom: (value, _Source()) for atom, value in constants}
        known |= zip(jaxpr.invars, given, strict=True)

        def read(atom: Any) -> tuple[Any, _Source]:
            return (atom.val, _Source()) if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            operands, name = list(map(read, equation.invars)), equation.primitive.name
            if name == "jit" and interpreter.has(equation, (*_PRODUCTS, "name")):
                results = self._run(equation.params["jaxpr"], operands)
            elif name == "name":
                label, ((value, source),) = equation.params["name"], operands
                value = jnp.asarray(self._replaced.get(label, value), value.dtype)
                self._named[label], results = (value, source), [(value, source)]
            else:
                source = self._source(equation, operands)
                values = interpreter.bind(equation, [value for value, _ in operands])
                results = [(value, source) for value in values]
            known |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def _source(self, equation: Any, operands: list[tuple[Any, _Source]]) -> _Source:
        sources, name = [source for _, source in operands], equation.primitive.name
        weights = frozenset[str]().union(*(source.weights for source in sources))
        is_learnt = any(source.is_learnt for source in sources)
        found = _Source(has_examples=True, is_learnt=is_learnt)
        if not any(source.has_examples for source in sources):
            return _Source(weights=weights, is_learnt=is_learnt)
        if weights and name in _PRODUCTS:
            side = int(sources[1].has_examples)
            summed = equation.params["dimension_numbers"][0][side] if name == _PRODUCTS[0] else ()
            rows = None if 0 in summed else operands[side][0]
            self._layers.append(_Layer(rows, weights, sources[side]))
            return found._replace(layers=frozenset([len(self._layers) - 1]), is_product=True)
        if weights and interpreter.has(equation, _PRODUCTS):
            return found._replace(layers=frozenset([_HIDDEN]))
        layers = frozenset[int]().union(*(source.layers for source in sources))
        return found._replace(layers=layers, is_product=name == "reshape" and sources[0].is_product)
