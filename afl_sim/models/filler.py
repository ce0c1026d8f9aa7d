"""Leaves the filler of a short batch out of BatchNorm's statistics."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.data.dataset import Batch
from afl_sim.models import modes
from afl_sim.models.task import REAL

# (a BatchNorm's place in the model, its input, its keyword arguments) -> the arguments to use
Masking = Callable[[Any, jax.Array, dict[str, Any]], dict[str, Any]]
LEAKS = (
    "With client.epochs, a short last batch is filled with repeats, and this model or loss mixes a "
    "batch's examples, as a mean over them does. Only BatchNorm can leave the repeats out, and not "
    "from rows that are flattened with time first. Use client.steps."
)


def mask(real: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Where `axis` has several rows for each example, they are taken to be adjacent."""
    others = [dim for dim in range(len(shape)) if dim != axis]
    return jnp.expand_dims(real.repeat(shape[axis] // len(real)), others)


def left_out(call: Callable[[Batch, Masking | None], modes.Applied], batch: Batch) -> modes.Applied:
    """A trace with one example more shows on which axis each BatchNorm has the examples."""
    if (real := batch.get(REAL)) is None:
        return call(batch, None)
    count, wider = len(real), collections.defaultdict[Any, set[Any]](set)

    def measure(layer: Any, x: jax.Array, options: dict[str, Any]) -> dict[str, Any]:
        wider[layer].add(x.shape)
        return options

    def masked(layer: Any, x: jax.Array, options: dict[str, Any]) -> dict[str, Any]:
        for axis, size in enumerate(x.shape[:-1]):
            grown = *x.shape[:axis], size + size // count, *x.shape[axis + 1 :]
            if size % count == 0 and grown in wider[layer]:
                given = options.get("mask")
                kept = mask(real, x.shape, axis)
                return options | {"mask": kept if given is None else kept & given.astype(bool)}
        return options

    more = {k: jax.ShapeDtypeStruct((count + 1, *v.shape[1:]), v.dtype) for k, v in batch.items()}
    jax.eval_shape(lambda wide: call(wide, measure), more)
    return call(batch, masked)
