"""Rules that see the whole buffer at once.

The robust rules' guarantees count updates, not clients: a fast client can fill several places.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators.protocol import Aggregator, Arrival, Population, RoundSize, Update
from afl_sim.base import errors
from afl_sim.base.records import Tree, conform

TRIM = errors.Accepts(
    "a number of at least 0 and below 0.5", lambda v: errors.DECAY.test(v) and v < 0.5
)
BYZANTINE = errors.whole(0, 10**6)
_NETWORK_LIMIT = 32  # the largest buffer that is sorted by an unrolled network


class BufferedState(NamedTuple):
    filled: Any
    rows: tuple[Tree, Arrival]
    size: RoundSize | None  # where rounds differ in it


def buffered(reduce: Callable[[Tree, Arrival], Tree], learning_rate: float = 1.0) -> Aggregator:
    """x += learning_rate * reduce(deltas, arrivals).

    Each leaf of `deltas` and each field of `arrivals` has a row for each of the round's updates,
    in order of arrival. Skipped updates leave zero deltas of size 0 at the end.

    Args:
        reduce: `(deltas, arrivals) -> step`, where the step is shaped like the parameters.
        learning_rate: the model moves by this times the result.

    Examples:
        >>> rule = buffered(lambda deltas, arrivals: jax.tree.map(lambda d: d.mean(0), deltas))
    """
    errors.FUNCTION.check(reduce=reduce)

    def init(params: Tree, population: Population) -> Tree:
        zero = jnp.int32(0)
        blank = (params, Arrival(zero, zero, zero, zero, jax.random.key(0)))
        size = population.buffer_size
        rows = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), blank)
        return BufferedState(0, rows, RoundSize() if population.rounds_vary else None)

    def add(state: BufferedState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        new = update.delta, arrival
        rows = jax.tree.map(lambda rows, x: rows.at[state.filled].set(x), state.rows, new)
        return BufferedState(state.filled + 1, rows, state.size), memory

    def commit(state: BufferedState, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        rows = jax.tree.map(lambda x: x[: state.size and state.size.count], state.rows)
        (step,) = conform("The buffered function", (reduce(*rows),), params=params)
        return optax.tree.add_scale(params, learning_rate, step), optax.tree.zeros_like(state)

    return Aggregator(init, add, commit)


def median(learning_rate: float = 1.0) -> Aggregator:
    """Each coordinate's median over the buffer (Yin et al. 2018, arXiv 1803.01498).

    Args:
        learning_rate: the model moves by this times the result.
    """
    return _middle(lambda size, is_cap: (size - 1) // 2, learning_rate)


def trimmed_mean(learning_rate: float = 1.0, trim: float = 0.3) -> Aggregator:
    """Each coordinate's mean without its floor(trim * B) largest and smallest (Yin et al. 2018).

    Args:
        learning_rate: the model moves by this times the result.
        trim: the share to cut at each end, from 0 to below 0.5.
    """
    TRIM.check(trim=trim)

    def count(size: int, is_cap: bool) -> int:
        cut = int(trim * size + 1e-9)
        if trim and not cut and is_cap:
            raise errors.InputError(
                f"A trimmed mean with trim={trim} removes nothing from a buffer of {size}. Raise "
                "algorithm.trim, or schedule.buffer_size (or sample_size)."
            )
        return cut

    return _middle(count, learning_rate)


def _middle(count: Callable[[int, bool], int], learning_rate: float) -> Aggregator:
    def leaf(deltas: jax.Array) -> jax.Array:
        size, cut = len(deltas), count(len(deltas), False)
        if size > _NETWORK_LIMIT:
            return jnp.sort(deltas, axis=0)[cut : size - cut].mean(axis=0)
        # Odd-even transposition: XLA's sort takes one short column at a time, and is far slower.
        rows = list(deltas)
        for sweep in range(size):
            for i in range(sweep % 2, size - 1, 2):
                rows[i : i + 2] = jnp.minimum(*rows[i : i + 2]), jnp.maximum(*rows[i : i + 2])
        return jnp.stack(rows[cut : size - cut]).mean(axis=0)

    return _checked(buffered(lambda deltas, _: jax.tree.map(leaf, deltas), learning_rate), count)


def krum(learning_rate: float = 1.0, byzantine: int | None = None) -> Aggregator:
    """The delta closest to its B - f - 2 nearest neighbours (Blanchard et al. 2017).

    Closeness is the sum of squared distances. A round with fewer than B updates lowers f as far as
    its size requires, down to 0.

    Args:
        learning_rate: the model moves by this times the result.
        byzantine: f, the number of bad updates to withstand. It needs B >= 2f + 3, and is by
            default the largest that does.
    """
    (BYZANTINE | errors.NONE).check(byzantine=byzantine)

    def neighbours(size: int, is_cap: bool) -> int:
        bad = max(1, (size - 3) // 2) if byzantine is None else byzantine
        if size < 2 * bad + 3 and is_cap:
            raise errors.InputError(
                f"Krum needs a buffer of 2f + 3 = {2 * bad + 3} to withstand f = {bad} bad "
                f"updates, but schedule.buffer_size (or sample_size) is {size}."
            )
        return max(0, size - min(bad, max(0, (size - 3) // 2)) - 2)

    def select(deltas: Tree, arrivals: Arrival) -> Tree:
        size = len(arrivals.client)
        rows = jnp.concatenate([leaf.reshape(size, -1) for leaf in jax.tree.leaves(deltas)], 1)
        distances = jax.lax.map(lambda row: ((rows - row) ** 2).sum(axis=1), rows)
        scores = jnp.sort(distances, axis=1)[:, 1 : neighbours(size, False) + 1].sum(axis=1)
        return jax.tree.map(lambda leaf: leaf[scores.argmin()], deltas)

    return _checked(buffered(select, learning_rate), neighbours)


def _checked(rule: Aggregator, check: Callable[[int, bool], object]) -> Aggregator:
    """Refuses a buffer that is too small at the start, not at the first round."""

    def init(params: Tree, population: Population) -> Tree:
        check(population.buffer_size, True)
        return rule.init(params, population)

    return rule.replace(init=init)
