"""Pooling as elementwise work on slices. XLA's own gradients of it take one window at a time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.rewrites import interpreter, limits
from afl_sim.rewrites.fences import stored
from afl_sim.rewrites.interpreter import Scope

_ELEMENTWISE = ("add", "sub", "mul", "div", "max", "min", "neg", "abs", "tanh", "logistic")


@dataclasses.dataclass(frozen=True)
class _Windows:
    """Over an array of that `shape`. Each field has an entry for every axis."""

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @property
    def counts(self) -> list[int]:
        axes = zip(self.shape, self.sizes, self.strides, self.padding, strict=True)
        return [(n + sum(pads) - size) // stride + 1 for n, size, stride, pads in axes]

    @property
    def offsets(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*map(range, self.sizes)))

    def taps(self, x: jax.Array, fill: float) -> list[jax.Array]:
        """For each place in a window, that place's value in all windows."""
        x = jax.lax.pad(x, np.array(fill, x.dtype), [(*pads, 0) for pads in self.padding])
        spans = (np.array(self.counts) - 1) * self.strides + 1
        return [jax.lax.slice(x, at, (at + spans).tolist(), self.strides) for at in self.offsets]

    def spread(self, part: Callable[[Callable[[Any], Any], Any], jax.Array]) -> jax.Array:
        """The transpose of `taps`. `part(lay_out, place)` gives the values for that place."""
        if self.sizes == self.strides:  # all places at once, on axes of their own
            places = np.arange(len(self.offsets), dtype=np.int8).reshape(self._merge(None))
            shape = self._merge(self.counts)
            x = part(lambda x: x.reshape(self._merge(self.counts, 1)), places)
            x = jnp.broadcast_to(x, shape).reshape(np.multiply(self.counts, self.sizes))
            return self._place(x, (0,) * x.ndim, (1,) * x.ndim)
        parts = (
            self._place(part(lambda x: x, np.int8(place)), at, self.strides)
            for place, at in enumerate(self.offsets)
        )
        return functools.reduce(jnp.add, parts)

    def _merge(self, counts: Sequence[int] | None, size: int | None = None) -> list[int]:
        """A shape in which each pooled axis is followed by one for the places in a window."""
        pairs = zip(counts or [1] * len(self.sizes), self.sizes, strict=True)
        return [n for count, k in pairs for n in ([count, size or k] if k > 1 else [count])]

    def _place(self, x: jax.Array, at: Sequence[int], strides: Sequence[int]) -> jax.Array:
        axes = zip(self.shape, x.shape, at, self.padding, strides, strict=True)
        config = [
            (first - low, n - (first - low) - (count - 1) * stride - 1, stride - 1)
            for n, count, first, (low, _), stride in axes
        ]
        return jax.lax.pad(x, np.zeros((), x.dtype), config)


def sum_rule(equation: Any, scope: Scope) -> list[jax.Array] | None:
    windows = _windows(equation)
    return [_sum(windows, *scope.operands(equation))] if windows else None


def max_rule(equation: Any, scope: Scope) -> list[jax.Array] | None:
    if not (windows := _windows(equation)):
        return None
    (atom,) = equation.invars
    # As in JAX, the first of equal values wins.
    top, *others = windows.taps(jax.lax.stop_gradient(scope.read(atom)), -np.inf)
    winner = jnp.zeros(top.shape, np.int8)
    for place, tap in enumerate(others, 1):
        winner = jnp.where((tap > top) | (tap != tap), np.int8(place), winner)
        top = jnp.maximum(top, tap)
    return [_at_winners(atom, scope, windows, stored(winner))]


def _windows(equation: Any) -> _Windows | None:
    params, given = equation.params, equation.invars[0].aval
    sizes, strides = params["window_dimensions"], params["window_strides"]
    plain = {*params["base_dilation"], *params["window_dilation"]} == {1}
    padding = tuple(map(tuple, params["padding"]))
    margins = zip(padding, sizes, strict=True)
    margins_fit = all(0 <= n < size for pads, size in margins for n in pads)
    floating = jnp.issubdtype(given.dtype, jnp.floating)
    small = 1 < math.prod(sizes) <= limits.MAX_POOLED_WINDOW
    if plain and margins_fit and floating and small and equation.outvars[0].aval.size:
        return _Windows(given.shape, tuple(sizes), tuple(strides), padding)
    return None


def _at_winners(atom: Any, scope: Scope, windows: _Windows, winner: jax.Array) -> jax.Array:
    """Bias, scale and activation are done again on the winners, so their gradients are smaller."""
    source = scope.source(atom)
    if source is not None and _is_relu(source):
        return jax.nn.relu(_at_winners(source.invars[0], scope, windows, winner))
    if source is not None and source.primitive.name in _ELEMENTWISE:
        pooled = [axis for axis, n in enumerate(winner.shape) if n != windows.shape[axis]]
        pooled += [axis for axis, size in enumerate(windows.sizes) if size > 1]
        shapes = [operand.aval.shape for operand in source.invars]
        varies = [any(n != 1 and axis in pooled for axis, n in enumerate(s)) for s in shapes]
        if sum(varies) == 1 and shapes[place := varies.index(True)] == windows.shape:
            operands = scope.operands(source)
            operands[place] = _at_winners(source.invars[place], scope, windows, winner)
            return interpreter.bind(source, operands)[0]
    return stored(_pick(windows, scope.read(atom), winner))


def _is_relu(equation: Any) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return False
    origin = equation.params["call_jaxpr"].debug_info
    return origin.func_name == "relu" and "jax/_src/" in (origin.func_filename or "")


def _select(windows: _Windows, x: jax.Array, winner: jax.Array) -> jax.Array:
    picked, *others = windows.taps(x, -np.inf)
    for place, tap in enumerate(others, 1):
        picked = jnp.where(winner == place, tap, picked)
    return picked


def _to_winners(windows: _Windows, winner: jax.Array, gradient: jax.Array) -> tuple[Any, None]:
    return windows.spread(lambda lay, at: jnp.where(lay(winner) == at, lay(gradient), 0)), None


def _add_taps(windows: _Windows, x: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, windows.taps(x, 0))


_pick: Any = jax.custom_vjp(_select, nondiff_argnums=(0,))
_pick.defvjp(lambda windows, x, winner: (_select(windows, x, winner), winner), _to_winners)
_sum: Any = jax.custom_vjp(_add_taps, nondiff_argnums=(0,))
_sum.defvjp(
    lambda windows, x: (_add_taps(windows, x), None),
    lambda windows, _, gradient: (windows.spread(lambda lay, at: lay(gradient)),),
)
