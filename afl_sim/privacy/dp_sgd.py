"""One noisy gradient of DP-SGD: a Poisson sample, a clipped gradient for each, and noise.

It is the only way by which a private job reaches its client's examples.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.base import errors, machines
from afl_sim.base.records import Tree, count_bytes
from afl_sim.base.tracing import all_equations
from afl_sim.data import Data

_CACHE_BYTES, _DEVICE_BYTES = 12e6, 4e8  # of the gradients at once, with all arrays on their way
_MIN_CHUNK, _MAX_CHUNK = 4, 32  # fewer make convolutions slow


class Groups(NamedTuple):
    """Each one's rows follow one another in `order`, and each client's groups do too."""

    order: Any
    ends: Any  # of each group's rows
    sizes: Any
    firsts: Any  # each client's first group
    counts: Any  # and how many it has

    @classmethod
    def of(cls, data: Data) -> "Groups":
        assert data.groups is not None
        if data.units.sum() > data.groups.max() + 1:
            owners = np.unique([data.groups, data.clients], axis=1)[0]
            raise errors.InputError(
                f"{np.count_nonzero(np.bincount(owners) > 1):,} patients or other groups have rows "
                "at two clients, and privacy for each example would charge them at both. With "
                "data.partition=natural, keep each one's rows of one site only. If two sites gave "
                "one id to different people, make the ids differ."
            )
        order = np.lexsort((data.groups, data.clients))
        ends = np.flatnonzero(np.diff(data.groups[order], append=-1)) + 1
        arrays = order, ends, np.diff(ends, prepend=0), data.units.cumsum() - data.units, data.units
        return cls(*(array.astype(np.int32) for array in arrays))

    def rows(self, client: Any, group: Any) -> tuple[Callable[[Any], jax.Array], jax.Array]:
        """From places within that group of the client's to its rows, and their number."""
        order, ends, sizes, firsts, _ = map(jnp.asarray, self)
        end, size = ends[firsts[client] + group], sizes[firsts[client] + group]
        return lambda places: order[end - size + places % size], size


def sample(key: jax.Array, count: Any, batch_size: int, most: int) -> tuple[jax.Array, jax.Array]:
    """Each of `count` places with the probability batch_size / count, and how many those are."""
    count, bits = jnp.uint32(count), jax.random.bits(key, (most,), jnp.uint32)
    is_drawn = (bits < jnp.uint32(2**32 - 1) // count * batch_size) | (count <= batch_size)
    is_drawn &= jnp.arange(most, dtype=jnp.uint32) < count
    return jnp.nonzero(is_drawn, size=most)[0], is_drawn.sum()


def clipped_sum(
    of_one: Callable[[jax.Array, jax.Array], tuple[jax.Array, Tree]],
    drawn: tuple[jax.Array, jax.Array],
    key: jax.Array,
    clip: float,
    batch_size: int,
) -> tuple[jax.Array, Tree]:
    """The sums of the losses and of the clipped gradients. `of_one` takes a place and a key.

    Memory holds a chunk of the sample. On a CPU, the loop is as long as the sample. An accelerator
    would wait for the host at each turn of such a loop, so there it is as long as any sample gets.
    """
    (places, count), of_one = drawn, jax.jit(of_one)
    traced = of_one.trace(places[0], key)
    on_cpu = machines.platform() == "cpu"
    chunk = _chunk_size(traced.jaxpr, batch_size, _CACHE_BYTES if on_cpu else _DEVICE_BYTES)
    covered = count if on_cpu else min(len(places), largest_sample(batch_size))

    def add(turn: jax.Array, sums: Tree) -> Tree:
        slots = turn * chunk + jnp.arange(chunk)
        keys = jax.vmap(functools.partial(jax.random.fold_in, key))(slots)
        losses, gradients = jax.vmap(_finite)(jax.vmap(of_one)(places[slots], keys), slots < count)
        total, _ = optax.per_example_global_norm_clip(gradients, clip)
        return optax.tree.add(sums, (losses.sum().astype(jnp.float32), total))

    zeros = jnp.float32(0), optax.tree.zeros_like(traced.out_info[1])
    return jax.lax.fori_loop(0, (covered + chunk - 1) // chunk, add, zeros)


def largest_sample(batch_size: int) -> int:
    """By Bernstein's inequality, a sample is larger with a probability below 2^-80."""
    log = 80 * math.log(2)
    return math.ceil(batch_size + log / 3 + math.sqrt(log**2 / 9 + 2 * batch_size * log))


def _chunk_size(jaxpr: Any, batch_size: int, room: float) -> int:
    arrays = [atom.aval for equation in all_equations(jaxpr) for atom in equation.outvars]
    size = count_bytes([array for array in arrays if hasattr(array, "dtype")])
    return min(max(int(room / size), _MIN_CHUNK), _MAX_CHUNK, batch_size)


def _finite(tree: Tree, counts: jax.Array) -> Tree:
    """One example's NaN would show through any noise."""
    return jax.tree.map(lambda x: jnp.where(counts & jnp.isfinite(x), x, 0), tree)


def digest(tree: Tree, key: jax.Array) -> jax.Array:
    """Two words that depend on every bit of the floats, and on the key."""
    salts = jax.random.bits(key, (len(leaves := jax.tree.leaves(tree)), 2), jnp.uint32)
    total = jnp.zeros(2, jnp.uint32)
    for leaf, pair in zip(leaves, salts, strict=True):
        words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(leaf), jnp.uint32).ravel()
        places = jnp.arange(len(words), dtype=jnp.uint32)
        lanes = [_mixed(words ^ _mixed(places + salt)).sum(dtype=jnp.uint32) for salt in pair]
        total += jnp.stack(lanes)
    return total


def _mixed(words: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser."""
    words = (words ^ (words >> 16)) * jnp.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * jnp.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def folded(key: jax.Array, words: Any) -> jax.Array:
    return functools.reduce(jax.random.fold_in, words, key)
