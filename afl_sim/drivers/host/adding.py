"""Two ways to call the step's `add` for several arrivals: in one kernel, or one by one."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.aggregators import Update
from afl_sim.base.records import Tree, count_bytes
from afl_sim.core.parts import Parts
from afl_sim.core.state import Buffer, ClientState
from afl_sim.core.step import Step
from afl_sim.drivers import loops, tuning
from afl_sim.drivers.host.kernels import Kernels
from afl_sim.drivers.sharing import Jit

Added = tuple[Buffer, list[ClientState], Any]  # and the losses


class Adder(NamedTuple):
    add: Callable[[Buffer, list[ClientState], list[Update], np.ndarray], Added]
    capacity: int  # the arrivals that it takes at once, among which no client's state may repeat
    is_grouped: bool
    may_lag: bool  # large states must not pile up, nor slow jobs delay a stop


def choose(parts: Parts, kernels: Kernels, platform: str, is_batched: bool, jit: Jit) -> Adder:
    (snapshot, buffer, client), size = map(count_bytes, parts.shapes), parts.schedule.buffer_size
    small = tuning.SMALL_MODEL_BYTES_ON_CPU if platform == "cpu" else tuning.SMALL_MODEL_BYTES
    # Slow jobs are served one by one, so that a run can stop after any of them.
    may_group = is_batched or kernels.worth_grouping
    if may_group and max(snapshot, client, buffer / tuning.SMALL_MODELS_IN_A_SMALL_STATE) <= small:
        capacity = math.ceil(size / math.ceil(size / tuning.MAX_ADDS_IN_A_GROUP))
        # A masked loop also adds its padding, which a callback in the rule would see.
        is_masked = is_batched and not parts.server_traces[1].jaxpr.effects
        return Adder(_grouped(parts.step, capacity, is_masked, jit), capacity, True, True)
    is_large = buffer > max(small, tuning.MAX_MODELS_COPIED * snapshot)
    capacity = (
        min(size, int(tuning.OPERATIONS_BETWEEN_COPIES / max(1, kernels.operations)))
        if is_large
        else 1
    )
    is_light = max(snapshot, client, buffer) <= tuning.SMALL_MODEL_BYTES
    may_lag = is_light and kernels.operations <= tuning.MAX_JOB_OPERATIONS_READ_LATE
    return Adder(_one_by_one(parts.step, jit), max(1, capacity), False, may_lag)


def _one_by_one(step: Step, jit: Jit) -> Callable[..., Added]:
    """Nobody sees the buffer between two of these adds, so all but the first write in place."""
    copying, overwriting = jit(step.add), jit(step.add, donate_argnums=(0,))

    def add(buffer: Buffer, clients: list[ClientState], updates: list[Update], ids: Any) -> Added:
        later, losses = list[ClientState](), []
        for arguments in zip(clients, updates, ids, strict=True):
            buffer, client, loss = (overwriting if later else copying)(buffer, *arguments)
            later.append(client)
            losses.append(loss)
        return buffer, later, losses

    return add


def _grouped(step: Step, capacity: int, is_masked: bool, jit: Jit) -> Callable[..., Added]:
    def turn(buffer: Buffer, arguments: Tree) -> tuple[Buffer, Tree]:
        buffer, *outputs = step.add(buffer, *arguments)
        return buffer, outputs

    @jit
    def add_several(buffer: Buffer, clients: Any, updates: Any, ids: jax.Array) -> Added:
        clients, updates = loops.stack(clients), loops.stack(updates)
        # The loop ends before the padding, whose ids are all 0, or where the run is to end.
        goes_on = ids.any(axis=1) & (jnp.isfinite(updates.loss) | step.skip_nonfinite)
        count, outputs = jnp.cumprod(goes_on).sum(), [clients, updates.loss]
        buffer, (later, losses) = loops.scan_first(
            count, turn, buffer, (clients, updates, ids), outputs, is_masked
        )
        return buffer, loops.unstack(later, capacity), losses

    def add(buffer: Buffer, clients: list[ClientState], updates: list[Update], ids: Any) -> Added:
        padded = np.zeros((capacity, ids.shape[1]), np.uint32)
        padded[: len(ids)] = ids
        return add_several(
            buffer, loops.pad(clients, capacity), loops.pad(updates, capacity), padded
        )

    return add
