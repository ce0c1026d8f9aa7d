"""Whether a state can go on in a simulation. One from another would silently give wrong results.

The test is of the state's content, not of its origin. So a state may go on with another learning
rate or client rule, and one that was edited to fit is taken.
"""

import math

import jax
import numpy as np
from jax.extend import core

from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.core import asm
from afl_sim.core.parts import Parts
from afl_sim.core.state import State
from afl_sim.timing import Schedule
from afl_sim.timing.events import UnansweredError


def check_model(parts: Parts, state: State) -> None:
    """For a method that reads values."""
    if type(core.find_top_trace(())).__name__ != "EvalTrace":  # a cache would keep its tracers
        raise errors.InputError(
            "This method reads values on the host, so it cannot be inside jax.jit, vmap or grad. "
            "sim.scan can."
        )
    _check_model(parts, state)


def check_state(parts: Parts, state: State) -> None:
    check_model(parts, state)
    _check_rule(parts, state)
    if parts.schedule.traits.may_ask and state.losses is None:
        raise _foreign("it has not kept the losses that a policy may ask for")
    _check_arrivals(parts, state)


def check_arrays(parts: Parts, state: State) -> None:
    """They may be tracers."""
    _check_model(parts, state)
    _check_rule(parts, state)


def check_schedule(parts: Parts, state: State) -> None:
    check_type(state)
    _check_sizes(parts, state)
    _check_arrivals(parts, state)


def check_type(state: object) -> None:
    if not isinstance(state, State):
        problem = f"must be an afl.State, as from sim.init(), not a {type(state).__name__}."
        raise errors.ArgumentError("state", problem)


def _check_model(parts: Parts, state: State) -> None:
    check_type(state)
    if not _alike(state.params, parts.shapes.snapshot.params):
        raise _foreign("its parameters have other names or shapes than this model's")
    if not _alike(state.newcomer.kept, parts.shapes.client.kept):
        raise _foreign("its clients keep another kind of state")
    account = state.account
    if parts.accountant and (not account or account.terms != parts.accountant.terms):
        cause = "it was made with other noise, clipping or sampling, and a new state's epsilon is 0"
        raise _foreign(cause)


def _check_sizes(parts: Parts, state: State) -> None:
    for name, found, own in (
        ("number of clients", asm.count_clients(state.asm), parts.schedule.num_clients),
        ("buffer size", state.counts.buffer_size, parts.schedule.buffer_size),
    ):
        if found != own:
            raise _foreign(f"its {name} is {found:,}, and this simulation's is {own:,}")


def _check_rule(parts: Parts, state: State) -> None:
    _check_sizes(parts, state)
    memory, aggregator = parts.shapes.client.memory, parts.shapes.buffer.aggregator
    lacks_memory = memory is not None and not _alike(state.initial_memory, memory)
    if lacks_memory or not _alike(state.aggregator, aggregator):
        raise _foreign("it holds what another aggregator keeps")


def _check_arrivals(parts: Parts, state: State) -> None:
    if not follows(parts.schedule, state):
        raise _foreign("its arrivals so far are not this schedule's")


def follows(schedule: Schedule, state: State) -> bool:
    """Whether the state's last arrival is the schedule's, and it is ready for the next."""
    schedule = schedule.given(state.answers)
    try:
        if not state.arrivals:
            return np.array_equal(state.asm.lookup, schedule.initial_lookup())
        last, upcoming = schedule.event(state.arrivals - 1), schedule.event(state.arrivals)
    except UnansweredError:
        return False
    if last is None or not math.isclose(last.time, state.time, rel_tol=1e-9):
        return False
    if last.start_version + last.staleness + last.committed != state.version:
        return False
    return not upcoming or asm.held_version(state.asm, upcoming.client) == upcoming.start_version


def _alike(tree: Tree, shapes: Tree) -> bool:
    (leaves, structure), (expected, own) = jax.tree.flatten(tree), jax.tree.flatten(shapes)
    same_structure = structure == own  # type: ignore[operator]
    return same_structure and [np.shape(x) for x in leaves] == [x.shape for x in expected]


def _foreign(cause: str) -> errors.ArgumentError:
    problem = f"belongs to another simulation: {cause}. To go on from its model, use "
    return errors.ArgumentError("state", problem + "sim.init(state.params).")
