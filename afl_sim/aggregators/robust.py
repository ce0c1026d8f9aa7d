"""Rules that see the whole buffer at once.

The robust rules' guarantees count updates, not clients: a fast client can fill several places.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.aggregators import reducers
from afl_sim.aggregators.protocol import Aggregator, Arrival, Population, RoundSize, Update
from afl_sim.base import errors
from afl_sim.base.records import Tree, conform

TRIM = errors.Accepts(
    "a number of at least 0 and below 0.5", lambda v: errors.DECAY.test(v) and v < 0.5
)
BYZANTINE = errors.whole(0, 10**6)
PREMIX = errors.one_of(["nnm", "bucketing"])
KRUM_SPARE = 3  # it needs 2f + 3 rows, and the others 2f + 1


class BufferedState(NamedTuple):
    filled: Any
    rows: tuple[Tree, Arrival]
    size: RoundSize
    own: Tree = None  # the state of `reduce`. Checkpoints store it under this name


def buffered(
    reduce: Callable[..., Tree],
    learning_rate: float = 1.0,
    *,
    init: Callable[[Tree], Tree] | None = None,
) -> Aggregator:
    """x += learning_rate * reduce(deltas, arrivals).

    Each leaf of `deltas` and each field of `arrivals` has a row for each of the round's updates,
    in order of arrival. A skipped update has none, and a round without any changes nothing.

    Args:
        reduce: `(deltas, arrivals) -> step`, where the step is shaped like the parameters.
        learning_rate: the model moves by this times the result.
        init: `params -> state`. With it, `reduce` is `(deltas, arrivals, state) -> (step, state)`.

    Examples:
        >>> rule = buffered(lambda deltas, arrivals: jax.tree.map(lambda d: d.mean(0), deltas))
    """
    errors.FUNCTION.check(reduce=reduce)
    (errors.FUNCTION | errors.NONE).check(init=init)

    def begin(params: Tree, population: Population) -> Tree:
        zero = jnp.int32(0)
        blank = (params, Arrival(zero, zero, zero, zero, jax.random.key(0)))
        size = population.buffer_size
        rows = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), blank)
        return BufferedState(0, rows, RoundSize(), init and init(params))

    def add(state: BufferedState, memory: Tree, update: Update, arrival: Arrival) -> Tree:
        new = update.delta, arrival
        rows = jax.tree.map(lambda rows, x: rows.at[state.filled].set(x), state.rows, new)
        return state._replace(filled=state.filled + 1, rows=rows), memory

    def commit(state: BufferedState, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        if state.size.count == 0:
            return params, state
        rows = jax.tree.map(lambda x: x[: state.size.count], state.rows)
        result = reduce(*rows, state.own) if init else (reduce(*rows), None)
        step, kept = conform("The buffered function", result, params=params, state=state.own)
        cleared = optax.tree.zeros_like(state)._replace(own=kept)
        return optax.tree.add_scale(params, learning_rate, step), cleared

    return Aggregator(begin, add, commit)


def median(
    learning_rate: float = 1.0, *, premix: str | None = None, byzantine: int | None = None
) -> Aggregator:
    """Each coordinate's median over the buffer (Yin et al. 2018, arXiv 1803.01498).

    Args:
        learning_rate: the model moves by this times the result.
        premix: `nnm` or `bucketing`, to go first.
        byzantine: f, the number of bad updates in a buffer, where the rule or `nnm` needs it. It
            must be below B / 2, and is by default the largest with B >= 2f + 3. A round with fewer
            than B updates lowers it as far as its size requires.
    """
    return _robust(lambda rows, bad: reducers.median(rows), learning_rate, premix, byzantine)


def trimmed_mean(
    learning_rate: float = 1.0,
    trim: float = 0.3,
    *,
    premix: str | None = None,
    byzantine: int | None = None,
) -> Aggregator:
    """Each coordinate's mean without its floor(trim * B) largest and smallest (Yin et al. 2018).

    Args:
        learning_rate: the model moves by this times the result.
        trim: the share to cut at each end, from 0 to below 0.5. After `bucketing`, as many are cut.
        premix: as in `median`.
        byzantine: as in `median`.
    """
    TRIM.check(trim=trim)

    def reduce(deltas: Tree, arrivals: Arrival) -> Tree:
        rows, _ = _mixed(deltas, arrivals, premix, byzantine, 1)
        cut = int(trim * len(arrivals.client) + 1e-9)
        return reducers.trimmed_mean(rows, min(cut, withstood(len(arrivals.client), premix, 1)))

    def check(size: int) -> None:
        if trim and trim * size + 1e-9 < 1:
            raise errors.InputError(
                f"A trimmed mean with trim={trim} removes nothing from a buffer of {size}. Raise "
                "algorithm.trim, or schedule.buffer_size (or sample_size)."
            )

    return _checked(buffered(reduce, learning_rate), premix, byzantine, 1, check)


def krum(
    learning_rate: float = 1.0, byzantine: int | None = None, *, premix: str | None = None
) -> Aggregator:
    """The delta closest to its B - f - 2 nearest neighbours (Blanchard et al. 2017).

    Args:
        learning_rate: the model moves by this times the result.
        byzantine: as in `median`, but it needs B >= 2f + 3.
        premix: as in `median`.
    """

    def check(size: int) -> None:
        if byzantine is None:
            _require_room(size, premix, 1, KRUM_SPARE)

    def reduce(deltas: Tree, arrivals: Arrival) -> Tree:
        return reducers.krum(*_mixed(deltas, arrivals, premix, byzantine, KRUM_SPARE))

    return _checked(buffered(reduce, learning_rate), premix, byzantine, KRUM_SPARE, check)


def multi_krum(
    learning_rate: float = 1.0, *, premix: str | None = None, byzantine: int | None = None
) -> Aggregator:
    """Multi-Krum of the buffer. `learning_rate`, `premix` and `byzantine` as in `median`."""
    return _robust(reducers.multi_krum, learning_rate, premix, byzantine)


def geometric_median(
    learning_rate: float = 1.0, *, premix: str | None = None, byzantine: int | None = None
) -> Aggregator:
    """The buffer's geometric median. `learning_rate`, `premix` and `byzantine` as in `median`."""
    return _robust(
        lambda rows, _: reducers.geometric_median(rows), learning_rate, premix, byzantine
    )


def centered_clipping(
    learning_rate: float = 1.0,
    radius: float | None = None,
    *,
    premix: str | None = None,
    byzantine: int | None = None,
) -> Aggregator:
    """`reducers.centered_clipping` of the buffer around its last result, which starts at 0.

    Args:
        learning_rate: the model moves by this times the result.
        radius: in units of an update. By default, each round's median distance from the centre.
        premix: as in `median`.
        byzantine: as in `median`.
    """
    (errors.POSITIVE | errors.NONE).check(radius=radius)

    def reduce(deltas: Tree, arrivals: Arrival, center: Tree) -> tuple[Tree, Tree]:
        rows, _ = _mixed(deltas, arrivals, premix, byzantine, 1)
        return (reducers.centered_clipping(rows, center, radius),) * 2

    rule = buffered(reduce, learning_rate, init=optax.tree.zeros_like)
    return _checked(rule, premix, byzantine, 1)


def withstood(size: int, premix: str | None, spare: int) -> int:
    """The largest f for a rule that needs 2f + `spare` rows, or a negative number."""
    return ((-(-size // 2) if premix == "bucketing" else size) - spare) // 2


def _robust(
    reduce: Callable[[Tree, int], Tree], rate: float, premix: str | None, byzantine: int | None
) -> Aggregator:
    def of_buffer(deltas: Tree, arrivals: Arrival) -> Tree:
        return reduce(*_mixed(deltas, arrivals, premix, byzantine, 1))

    return _checked(buffered(of_buffer, rate), premix, byzantine, 1)


def _mixed(
    deltas: Tree, arrivals: Arrival, premix: str | None, byzantine: int | None, spare: int
) -> tuple[Tree, int]:
    """The rows that a reduction gets, and its f."""
    size = len(arrivals.client)
    bad = max(1, withstood(size, premix, KRUM_SPARE)) if byzantine is None else byzantine
    bad = max(0, min(bad, withstood(size, premix, spare)))
    if premix == "bucketing":
        return reducers.bucketing(deltas, arrivals.key[0]), bad
    return reducers.nnm(deltas, bad) if premix else deltas, bad


def _require_room(size: int, premix: str | None, bad: int, spare: int) -> None:
    if bad > withstood(size, premix, spare):
        raise errors.InputError(
            f"{'Krum' if spare == KRUM_SPARE else 'The rule'} needs a buffer of 2f + {spare} = "
            f"{2 * bad + spare}{' pairs' * (premix == 'bucketing')} to withstand f = {bad} bad "
            f"updates, but schedule.buffer_size (or sample_size) is {size}."
        )


def _checked(
    rule: Aggregator,
    premix: str | None,
    byzantine: int | None,
    spare: int,
    check: Callable[[int], None] = lambda size: None,
) -> Aggregator:
    """Refuses a buffer that is too small at the start, not at the first round."""
    (PREMIX | errors.NONE).check(premix=premix)
    (BYZANTINE | errors.NONE).check(byzantine=byzantine)

    def init(params: Tree, population: Population) -> Tree:
        check(population.buffer_size)
        if byzantine is not None:
            _require_room(population.buffer_size, premix, byzantine, spare)
        return rule.init(params, population)

    return rule.replace(init=init)
