"""Frozen records, and the trees of arrays and keys that they carry."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base import errors
from afl_sim.base.seeding import Stream

Tree = Any  # a pytree of arrays


class Record:
    """A base for frozen dataclasses. Unlike tuples, they can gain fields without breaking code."""

    def replace(self, **changes: Any) -> Self:
        """A copy with those fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def key(seed: jax.Array, stream: Stream, *counters: jax.Array) -> jax.Array:
    """The JAX key for one use. It costs nothing inside a kernel that does not use it."""
    result = jax.random.fold_in(jax.random.key(seed), int(stream))
    for counter in counters:
        result = jax.random.fold_in(result, counter)
    return result


def all_leaves(test: Callable[[jax.Array], jax.Array], tree: Tree) -> jax.Array:
    """Whether every floating-point value in the tree passes the test."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return _all([test(x).all() for x in floats])


def _all(flags: list[jax.Array]) -> jax.Array:
    # JAX 0.11's compiler crashes on an empty constant in a function that is sharded over devices.
    return jnp.stack(flags).all() if flags else jnp.bool(True)


def as_arrays(tree: Tree) -> Tree:
    """Gives Python numbers a firm dtype, so that later values do not cause a second trace."""

    def convert(path: Any, leaf: Any) -> jax.Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise errors.InputError(
                "State can only be jitted and checkpointed if it is made of arrays and numbers, "
                f"but {jax.tree_util.keystr(path) or 'it'} is a {type(leaf).__name__}."
            )
        array = jnp.asarray(leaf)
        return array.astype(array.dtype) if jax.typeof(array).weak_type else array

    return jax.tree.map_with_path(convert, tree)


def widen(tree: Tree) -> Tree:
    """With floats of at least 32 bits, in which sums do not lose small terms."""

    def leaf(x: Any) -> Any:
        narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        return x.astype(jnp.float32) if narrow else x

    return jax.tree.map(leaf, tree)


def cast_like(tree: Tree, like: Tree) -> Tree:
    """With the dtypes of `like`. Mixing precisions promotes, but a loop must keep its types."""

    def leaf(x: Any, model: Any) -> Any:
        dtype = jax.typeof(model).dtype if not hasattr(model, "dtype") else model.dtype
        return x if jax.typeof(x).dtype == dtype else jnp.asarray(x, dtype)

    return jax.tree.map(leaf, tree, like)


def toward(mean: Tree, new: Tree, share: Any) -> Tree:
    """A step of a running mean, which stays among its values: a variance cannot turn negative.

    Whole numbers are taken as they come.
    """

    def leaf(old: jax.Array, x: Any) -> jax.Array:
        if not jnp.issubdtype((x := jnp.asarray(x, old.dtype)).dtype, jnp.inexact):
            return x
        is_endless = jnp.isinf(old) & (x == old)  # as a constant may be
        return old + jnp.where(is_endless, 0, x - old) * jnp.asarray(share, old.dtype)

    return jax.tree.map(leaf, mean, new)


def stays_finite(old: Tree, new: Tree) -> jax.Array:
    """Whether no value has turned NaN or infinite. A constant, such as a mask, may be infinite."""
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    flags = [all_leaves(lambda x, was=was: jnp.isfinite(x) | (x == was), now) for was, now in pairs]  # type: ignore[misc]
    return _all(flags)


def host() -> Any:
    """The CPU, or the first device where JAX was told to start no back end for the CPU."""
    platforms = jax.config.values["jax_platforms"]
    return jax.local_devices(backend="cpu" if not platforms or "cpu" in platforms else None)[0]


def count_bytes(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def rows_like(arrays: Tree, count: int) -> Tree:
    """The shapes of that many rows of each, as JAX would take them."""

    def leaf(x: Any) -> Any:
        return jax.ShapeDtypeStruct((count, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))

    return jax.tree.map(leaf, dict(arrays))


def known(array: Any) -> Any:
    """In NumPy unless it is traced, so that the host computes with it at once, and in 64 bits."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(leaf: Any) -> np.ndarray:
    """NumPy cannot hold a key, so it gets the key's data."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def names_of(tree: Tree) -> list[str]:
    """Each leaf's path, such as `head/kernel`."""
    paths = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths]


def conform(function: str, result: Tree, /, **before: Tree) -> tuple[Tree, ...]:
    """Checks, while tracing, that a function returned values like those it was given."""
    if not (isinstance(result, tuple) and len(result) == len(before)):
        raise errors.InputError(f"{function} must return ({', '.join(before)}).")

    def leaf(name: str, path: Tree, old: jax.Array, new: Tree) -> jax.Array:
        was, now = jax.typeof(old), jax.typeof(new)
        literal = getattr(now, "weak_type", False) and jnp.result_type(old, new) == was.dtype
        # In 64-bit mode, any Python number or count that was made an array has promoted it.
        promoted = (str(was.dtype), str(now.dtype)) in (("float32", "float64"), ("int32", "int64"))
        if was.shape != now.shape or (was.dtype != now.dtype and not (literal or promoted)):
            raise errors.InputError(
                f"{function} changes {name}{jax.tree_util.keystr(path)} from {was.dtype} "
                f"{was.shape} to {now.dtype} {now.shape}. Shapes and dtypes must stay as they are."
            )
        return jnp.asarray(new, was.dtype) if literal or promoted else new

    for (name, old), new in zip(before.items(), result, strict=True):
        was: object = jax.tree.structure(old)
        if was != (now := jax.tree.structure(new)):
            hint = " A rule that keeps memory needs init_memory." * (name == "memory")
            raise errors.InputError(
                f"{function} changes the structure of {name} from {was} to {now}.{hint}"
            )
    return tuple(
        jax.tree.map_with_path(lambda *rest, name=name: leaf(name, *rest), old, new)
        for (name, old), new in zip(before.items(), result, strict=True)
    )
