"""Narrower models, whose parameters are parts of the whole one's."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.base import errors
from afl_sim.base.records import Record, Tree, cast_like, names_of
from afl_sim.data.dataset import Batch
from afl_sim.models.layer_order import find_layers
from afl_sim.models.task import Task, example_metrics, initial_model

WIDTHS = errors.Accepts(
    "a list of fractions above 0 and up to 1",
    lambda v: type(v) in (list, tuple) and v and all(errors.FRACTION.test(x) and x for x in v),
)


def units(count: int, width: float) -> int:
    return math.ceil(count * width - 1e-9)


class _Axis(NamedTuple):
    """It has `outer` times the layer's `whole` units times `inner` entries, as after a flatten."""

    place: int
    whole: int
    held: int
    outer: int = 1
    inner: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Narrow(Record):
    """One width of a model.

    Attributes:
        task: takes the narrow parameters, which are like `shapes[0]`.
        axes: those that are cut, for each parameter.
        is_hidden: whether each parameter makes a hidden layer's outputs.
    """

    width: float
    task: Task
    shapes: tuple[Tree, Tree]
    axes: list[list[_Axis]]
    is_hidden: list[bool]

    def part(self, params: Tree, first: Any) -> Tree:
        """Each layer's units from `first` on, or for None from the start."""
        leaves, structure = jax.tree.flatten(params)
        return jax.tree.unflatten(structure, map(_cut, leaves, self.axes, [first] * len(leaves)))

    def mask(self, params: Tree, first: Any) -> Tree:
        part, spread = jax.vjp(lambda whole: self.part(whole, first), params)
        return spread(optax.tree.ones_like(part))[0]

    def on_whole(self, first: Any) -> Task:
        """It takes the whole parameters. In training, hidden outputs are divided by the width."""

        def taking_part(function: Callable[..., Any], factor: float) -> Callable[..., Any]:
            def call(params: Tree, *rest: Any) -> Any:
                leaves, structure = jax.tree.flatten(self.part(params, first))
                pairs = zip(leaves, self.is_hidden, strict=True)
                scaled = [x * factor if is_hidden else x for x, is_hidden in pairs]
                part = jax.tree.unflatten(structure, scaled)
                return function(cast_like(part, self.shapes[0]), *rest)

            return call

        metrics = self.task.metrics and taking_part(self.task.metrics, 1)
        return self.task.replace(loss=taking_part(self.task.loss, 1 / self.width), metrics=metrics)


def _cut(x: jax.Array, axes: list[_Axis], first: Any) -> jax.Array:
    for axis in axes:
        pick: Any = functools.partial(jax.lax.slice_in_dim, start_index=0, limit_index=axis.held)
        if first is not None:
            window = (first + jnp.arange(axis.held)) % axis.whole
            pick = functools.partial(jnp.take, indices=window, mode="clip")
        x = _of_units(x, axis, pick)
    return x


def _of_units(x: jax.Array, axis: _Axis, pick: Callable[..., jax.Array]) -> jax.Array:
    before, after = x.shape[: axis.place], x.shape[axis.place + 1 :]
    by_unit = x.reshape(*before, axis.outer, axis.whole, axis.inner, *after)
    return pick(by_unit, axis=axis.place + 1).reshape(*before, -1, *after)


def narrowed(task: Task, model: Any, batch: Batch, widths: Sequence[float]) -> list[Narrow]:
    """`batch` has a few preprocessed examples."""
    if not task.narrow or task.frozen:
        raise errors.InputError(
            "algorithm.widths needs mlp, cnn, mcmahan_cnn, resnet18, mobilenet_v2, or a function "
            "for the model that takes `width`, and no frozen parameters."
        )
    layers = [layer.params for layer in find_layers(task, model, batch)]
    if _shapes(_initial(task.narrow(1.0))) != _shapes(model):
        raise errors.InputError("For algorithm.widths, width=1 must give the whole model.")
    found = [_fitted(width, task.narrow(width), model, layers) for width in widths]
    _check_units(task, model, batch, min(found, key=lambda narrow: narrow.width))
    return found


def _check_units(task: Task, model: Any, batch: Batch, narrow: Narrow) -> None:
    """If the axes are understood, the model stays the same when two units trade places in each."""

    def swap(x: jax.Array, axes: list[_Axis]) -> jax.Array:
        for axis in axes:
            order = jnp.arange(axis.whole).at[:2].set(jnp.array([1, 0]))
            x = _of_units(x, axis, functools.partial(jnp.take, indices=order))
        return x

    @jax.jit
    def losses(params: Tree, stats: Tree, batch: Batch) -> list[jax.Array]:
        noise = optax.tree.random_like(jax.random.key(0), params)  # since biases start alike
        leaves, structure = jax.tree.flatten(moved := optax.tree.add_scale(params, 0.05, noise))
        swapped = jax.tree.unflatten(structure, map(swap, leaves, narrow.axes))
        rounded = optax.tree.add_scale(moved, 1e-7, noise)
        variants = (cast_like(variant, params) for variant in (moved, swapped, rounded))
        return [example_metrics(task, variant, stats, batch)["loss"] for variant in variants]

    with jax.default_matmul_precision("highest"):
        same, swapped, rounded = losses(*model, batch)
        if not np.allclose(swapped, same, 1e-4, 1e-5 + 10 * np.abs(rounded - same).max()):
            raise errors.InputError(
                "For algorithm.widths, each layer must take the units of one earlier layer, and "
                "this model splits or joins them, as fused gates or attention heads do."
            )


def _initial(task: Task) -> tuple[Tree, Tree]:
    return jax.eval_shape(lambda: initial_model(task, jax.random.key(0)))


def _shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    return dict(zip(names_of(tree), map(jnp.shape, jax.tree.leaves(tree)), strict=True))


def _fitted(width: float, task: Task, model: Any, layers: list[tuple[str, ...]]) -> Narrow:
    shapes = _initial(task)
    whole, held = _shapes(model[0]), _shapes(shapes[0])
    if _shapes(shapes[1]) != _shapes(model[1]):
        raise errors.InputError(
            "algorithm.widths cannot go with BatchNorm, whose statistics differ between widths. "
            "Use GroupNorm or LayerNorm."
        )
    if whole.keys() != held.keys():
        raise errors.InputError("For algorithm.widths, every width must have the same layers.")
    axes, hidden, earlier = dict[str, list[_Axis]](), set[str](), list[tuple[int, int]]()
    for layer in layers:
        made = []
        for name in layer:
            of_torch, axes[name] = name.endswith("weight"), []
            inputs = 1 if of_torch else len(whole[name]) - 2
            for place, pair in enumerate(zip(whole[name], held[name], strict=True)):
                if pair[0] == pair[1]:
                    continue
                if place == inputs and earlier:
                    axes[name].append(_of_inputs(name, place, pair, earlier, of_torch))
                else:
                    axes[name].append(_Axis(place, *pair))
                    made.append((name, pair))
        kernels = [name for name, _ in made if len(whole[name]) > 1]
        has_norm = any(name.endswith("scale") for name in layer)  # which the bias then belongs to
        is_bias = all(name.endswith("bias") for name in layer)  # of a layer that is kept apart
        hidden.update(dict(made) if is_bias or (kernels and not has_norm) else kernels)
        earlier += [pair for _, pair in made]
    return Narrow(width, task, shapes, [axes[k] for k in whole], [k in hidden for k in whole])


def _of_inputs(name: str, place: int, pair: Any, earlier: list[Any], of_torch: bool) -> _Axis:
    """They are the units of an earlier layer, maybe for each pixel. PyTorch has those last."""
    fitting = [(a, b) for a, b in earlier if not pair[0] % a and pair[0] // a * b == pair[1]]
    whole, held = fitting[-1] if fitting else (0, 0)
    if not whole:
        raise errors.InputError(f"For algorithm.widths, the inputs of {name} are no layer's units.")
    pixels = pair[0] // whole
    return _Axis(place, whole, held, *((1, pixels) if of_torch else (pixels, 1)))
