"""The robust reductions, as plain functions of stacked updates.

`updates` is a pytree whose leaves have a row for each update, as `buffered` gives them. Distances
are between whole updates. `byzantine` is f, the number of bad rows to withstand. NaN, and any value
beyond 1e12, counts as 1e12, so a bad row cannot spoil a sum or a sort.

Examples:
    >>> updates = jnp.array([[1.0, 2.0], [2.0, 3.0], [3.0, 4.0], [jnp.nan, 1e30]])
    >>> median(nnm(updates, byzantine=1)).tolist()
    [2.0, 3.0]
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from afl_sim.base import errors
from afl_sim.base.records import Tree

__all__ = [
    "bucketing",
    "centered_clipping",
    "geometric_median",
    "krum",
    "median",
    "multi_krum",
    "nnm",
    "trimmed_mean",
    "weighted_median",
]

_LARGEST = 1e12  # whose squares can be summed in 32 bits
_FEW = 32  # rows, for which comparing them all beats XLA's sort of one short column at a time
_WEISZFELD_PASSES = 200


def bounded(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda x: jnp.clip(jnp.where(jnp.isnan(x), _LARGEST, x), -_LARGEST, _LARGEST), tree
    )


def median(updates: Tree) -> Tree:
    """Each coordinate's median of `updates` (Yin et al. 2018)."""
    return trimmed_mean(updates, (_count(updates) - 1) // 2)


def trimmed_mean(updates: Tree, byzantine: int) -> Tree:
    """Each coordinate's mean of `updates`, without the `byzantine` largest and smallest."""
    count = _count(updates)
    errors.whole(0, (count - 1) // 2).check(byzantine=byzantine)

    def leaf(values: jax.Array) -> jax.Array:
        if count > _FEW:
            return jnp.sort(values, axis=0)[byzantine : count - byzantine].mean(axis=0)
        rows = list(values)
        for sweep in range(count):  # odd-even transposition
            for i in range(sweep % 2, count - 1, 2):
                rows[i : i + 2] = jnp.minimum(*rows[i : i + 2]), jnp.maximum(*rows[i : i + 2])
        return jnp.stack(rows[byzantine : count - byzantine]).mean(axis=0)

    return jax.tree.map(leaf, bounded(updates))


def weighted_median(updates: Tree, weights: Any) -> Tree:
    """Each coordinate's median, as if each row of `updates` were there `weights` times."""
    rows, unravel = _matrix(updates)
    weights = jnp.asarray(weights) * 1  # which makes numbers of booleans
    half = weights.sum() / 2
    if len(rows) > _FEW:
        order = jnp.argsort(rows, axis=0)
        rows, up_to = jnp.take_along_axis(rows, order, 0), jnp.cumsum(weights[order], axis=0)
    else:
        below = (weight * (row <= rows) for weight, row in zip(weights, rows, strict=True))
        up_to = functools.reduce(jnp.add, below)
    low, high = (jnp.where(past, rows, _LARGEST).min(0) for past in (up_to >= half, up_to > half))
    return unravel(jnp.where(half > 0, (low + high) / 2, 0))


def krum(updates: Tree, byzantine: int) -> Tree:
    """The row of the n `updates` that is closest to its n - `byzantine` - 2 nearest others."""
    rows, unravel = _matrix(updates)
    errors.whole(0, len(rows) - 1).check(byzantine=byzantine)
    return unravel(rows[_scores(rows, max(0, len(rows) - byzantine - 2)).argmin()])


def multi_krum(updates: Tree, byzantine: int) -> Tree:
    """The mean of the k = n - `byzantine` `updates` that are closest to their k - 1 nearest."""
    rows, unravel = _matrix(updates)
    errors.whole(0, len(rows) - 1).check(byzantine=byzantine)
    kept = len(rows) - byzantine
    return unravel(rows[jnp.argsort(_scores(rows, kept - 1))[:kept]].mean(axis=0))


def geometric_median(updates: Tree) -> Tree:
    """The point with the least sum of distances to `updates` (Pillutla et al. 2022).

    Weiszfeld's iteration finds it to about a thousandth of the rows' spread, at any scale.
    """
    rows, unravel = _matrix(updates)
    # From a centre and in a unit that bad rows cannot move. The passes need only inner products.
    center = median(rows)
    offsets = jax.lax.map(lambda row: row - center, rows)  # or XLA sorts again for each row
    unit = jax.lax.stop_gradient(jnp.median(jnp.abs(offsets).max(axis=1)))
    offsets = bounded(offsets / jnp.where(unit > 0, unit, 1))
    products = jnp.matmul(offsets, offsets.T, precision="highest")
    floor = jnp.finfo(rows.dtype).eps * jnp.maximum(jnp.median(products.diagonal()), 1)

    def improve(shares: jax.Array, _: None) -> tuple[jax.Array, None]:
        inner = (products * shares).sum(axis=1)
        squares = products.diagonal() - 2 * inner + (shares * inner).sum()
        weights = jax.lax.rsqrt(jnp.maximum(squares, floor))
        return weights / weights.sum(), None

    shares, _ = jax.lax.scan(improve, jnp.zeros_like(products[0]), length=_WEISZFELD_PASSES)
    return unravel(center + unit * jnp.matmul(shares, offsets, precision="highest"))


def centered_clipping(updates: Tree, center: Tree, radius: Any = None) -> Tree:
    """`center` plus the mean of the `updates`' offsets from it, each cut to the length `radius`.

    By default the radius is the median of those lengths (Karimireddy et al. 2021 fix it).
    """
    (rows, unravel), flat = _matrix(updates), ravel_pytree(center)[0]
    offsets = rows - flat
    lengths = jnp.sqrt(jnp.maximum((offsets**2).sum(axis=1), jnp.finfo(rows.dtype).tiny))
    if radius is None:
        radius = jnp.sort(lengths)[(len(rows) - 1) // 2]
    return unravel(flat + (offsets * (radius / jnp.maximum(lengths, radius))[:, None]).mean(axis=0))


def nnm(updates: Tree, byzantine: int) -> Tree:
    """Each of the n `updates` becomes the mean of its n - `byzantine` nearest, itself included.

    This is nearest-neighbour mixing (Allouah et al. 2023), to go before another reduction.
    """
    rows, unravel = _matrix(updates)
    errors.whole(0, len(rows) - 1).check(byzantine=byzantine)
    kept = len(rows) - byzantine
    is_near = jnp.argsort(jnp.argsort(_distances(rows), axis=1), axis=1) < kept
    return jax.vmap(unravel)(jnp.matmul(is_near / kept, rows, precision="highest"))


def bucketing(updates: Tree, key: jax.Array, size: int = 2) -> Tree:
    """The means of groups of `size` among `updates`, drawn with `key` (Karimireddy et al. 2022).

    The last group may be smaller. It goes before another reduction.
    """
    errors.COUNT.check(size=size)
    rows, unravel = _matrix(updates)
    groups = jnp.argsort(jax.random.permutation(key, len(rows))) // size
    members = groups == jnp.arange(-(-len(rows) // size))[:, None]
    shares = members / members.sum(axis=1, keepdims=True)
    return jax.vmap(unravel)(jnp.matmul(shares, rows, precision="highest"))


def _count(updates: Tree) -> int:
    return len(jax.tree.leaves(updates)[0])


def _matrix(updates: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
    """A row for each update, and the way back from a row to a pytree."""
    updates = bounded(updates)
    rows = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(updates)]
    unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf[0], updates))[1]
    return jnp.concatenate(rows, axis=1), unravel


def _distances(rows: jax.Array) -> jax.Array:
    return jax.lax.map(lambda row: ((rows - row) ** 2).sum(axis=1), rows)


def _scores(rows: jax.Array, neighbours: int) -> jax.Array:
    return jnp.sort(_distances(rows), axis=1)[:, 1 : neighbours + 1].sum(axis=1)
