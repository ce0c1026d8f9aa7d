"""Whether a state can go on in a simulation. One from another would silently give wrong results.

The test is of the state's content, not of its origin. So a state may go on with another learning
rate or client rule, and one that was edited to fit is taken.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.extend import core

from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.core import CLIENTS, SERVER, Spec, first_state
from afl_sim.features import privacy, rounds
from afl_sim.simulation.state import State
from afl_sim.timing import Schedule
from afl_sim.timing.events import UnansweredError

_CAUSES = dict.fromkeys(["memory", "aggregator"], "it holds what another aggregator keeps")
_CAUSES["kept"] = "its clients keep another kind of state"


def check_model(spec: Spec, state: State) -> None:
    """For a method that reads values."""
    if type(core.find_top_trace(())).__name__ != "EvalTrace":  # a cache would keep its tracers
        raise errors.InputError(
            "This method reads values on the host, so it cannot be inside jax.jit, vmap or grad. "
            "sim.scan can."
        )
    _check_model(spec, state)


def adopted(spec: Spec, state: State) -> State:
    """The state as it goes on from the host."""
    check_model(spec, state)
    state = with_arrays_checked(spec, state)
    if spec.schedule.traits.may_ask and state.ledger.losses is None:
        raise _foreign("it has not kept the losses that a policy may ask for")
    check_schedule(spec, state)
    return state


def with_arrays_checked(spec: Spec, state: Any) -> State:
    """They may be tracers. What the server lacks, such as a count of skips, starts now."""
    _check_model(spec, state)
    _check_sizes(spec, state)
    for group, shapes in spec.shapes.items():
        node = state.nodes[group].get(0) if group in state.nodes else {}
        for name in sorted(name for name, entry in shapes.items() if entry is not None):
            if name not in node and group == SERVER:
                fresh = first_state(spec, {key: node["model"][key] for key in spec.model})
                state = state.changed(SERVER, 0, {name: fresh.server[name]})
            elif not _alike(node.get(name), shapes[name]):
                raise _foreign(_CAUSES.get(name, f"it has another {name} in the group {group}"))
    return spec.adopt(state)  # type: ignore[return-value]


def check_schedule(spec: Spec, state: State) -> None:
    check_type(state)
    _check_sizes(spec, state)
    if not follows(spec.schedule, state):
        raise _foreign("its arrivals so far are not this schedule's")


def check_type(state: object) -> None:
    if not isinstance(state, State):
        problem = f"must be an afl.State, as from sim.init(), not a {type(state).__name__}."
        raise errors.ArgumentError("state", problem)


def _check_model(spec: Spec, state: State) -> None:
    check_type(state)
    if not _alike(state.params, spec.shapes[SERVER]["model"]["params"]):
        raise _foreign("its parameters have other names or shapes than this model's")
    if not _alike(state.nodes[CLIENTS].default["kept"], spec.shapes[CLIENTS]["kept"]):
        raise _foreign(_CAUSES["kept"])
    if not privacy.has_terms(spec, state.ledger):
        cause = "it was made with other noise, clipping or sampling, and a new state's epsilon is 0"
        raise _foreign(cause)


def _check_sizes(spec: Spec, state: State) -> None:
    for name, found, ours in (
        ("number of clients", len(state.ledger.counts["lookup"].base), spec.schedule.num_clients),
        ("buffer size", rounds.of(state.ledger).buffer_size, spec.schedule.buffer_size),
    ):
        if found != ours:
            raise _foreign(f"its {name} is {found:,}, and this simulation's is {ours:,}")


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
    if last.round - 1 + last.committed != state.version:
        return False
    if upcoming and schedule.traits.is_star:
        return bool(state.ledger.counts["lookup"][upcoming.client] == upcoming.source)
    return not upcoming or upcoming.source in state.versions.entries


def _alike(tree: Tree, shapes: Tree) -> bool:
    (leaves, structure), (expected, ours) = jax.tree.flatten(tree), jax.tree.flatten(shapes)
    same_structure = structure == ours  # type: ignore[operator]
    return same_structure and [np.shape(x) for x in leaves] == [x.shape for x in expected]


def _foreign(cause: str) -> errors.ArgumentError:
    problem = f"belongs to another simulation: {cause}. To go on from its model, use "
    return errors.ArgumentError("state", problem + "sim.init(state.params).")
