"""A whole segment and its measurements, as a pure function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.core import Row, State
from afl_sim.drivers.scan.rounds import DenseStep
from afl_sim.drivers.scan.segments import Rounds


def scan(
    step: DenseStep,
    state: State,
    rounds: Rounds,
    wanted: Sequence[int],
    measure: Callable[[State, Any], Row],
) -> tuple[State, jax.Array, Row]:
    """Gives the last state, the losses, and the measurements, which are NaN from a divergence on.

    Args:
        wanted: the rows of `rounds` after which to measure. -1 stands for the start.
        measure: `(state, whether it is wanted) -> arrays`.
    """

    def one_row(state: State, given: Any) -> tuple[State, Any]:
        state, outcomes = step(state, given[0])
        return state, (outcomes, measure(state, given[1]))

    rows = np.array(wanted, int)
    is_wanted = np.isin(np.arange(len(rounds.made)), rows)
    before = measure(state, True) if -1 in wanted else None
    state, ((losses, is_finite), found) = jax.lax.scan(one_row, state, (rounds, is_wanted))
    if before:  # as the last, where -1 finds it
        found = {name: jnp.append(x, before[name][None], axis=0) for name, x in found.items()}
    has_diverged = jnp.isinf(losses).any(axis=1) | ~is_finite
    is_sound = (jnp.cumsum(has_diverged)[rows] == 0) | (rows < 0)
    return state, losses, {k: jnp.where(is_sound, x[rows].T, jnp.nan).T for k, x in found.items()}
