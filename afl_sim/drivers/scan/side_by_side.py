"""Simulations that differ only in numbers, trained in one `vmap`. It fills an accelerator."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from afl_sim.base.records import count_bytes
from afl_sim.core import State
from afl_sim.drivers import loops, options, tuning
from afl_sim.drivers.divergence import Served
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.scan.loop import Cuts, Loop, first_diverged


def is_worthwhile(engine: Engine) -> bool:
    is_alone = len(engine.choice.devices or ()) == 1
    return bool(engine.choice.batched and is_alone and options.is_worth_compiling(engine))


def train(
    engines: Sequence[Engine], firsts: Sequence[State], limits: Any, cuts: Cuts
) -> dict[int, list[Served]]:
    """The engines share a schedule, data and seed. One that is left out has to train by itself.

    That is one that diverges, or whose kernel differs from all others', or all if memory is short.
    """
    cells, results = [Loop(engine, is_masked=True) for engine in engines], dict[int, Any]()
    if not (planned := next(cells[0].plans(firsts[0], *limits), None)):
        return {}
    groups: dict[Any, dict[int, Any]] = {}
    for place, (cell, state) in enumerate(zip(cells, firsts, strict=True)):
        kernel = cell.kernel.find(cell.dense(state, planned), *cell.arguments(planned, range(0)))
        groups.setdefault(kernel.func, {})[place] = kernel.args[0]
    for kernel, numbers in groups.items():
        if len(numbers) > 1:
            call = functools.partial(_mapped, kernel, loops.stack(list(numbers.values())))
            states = {place: firsts[place] for place in numbers}
            results |= _together(call, cells[min(numbers)], states, limits, cuts)
    return results


def _together(
    call: Any, loop: Loop, states: dict[int, State], limits: Any, cuts: Cuts
) -> dict[int, list[Served]]:
    sound, held = {place: list[Served]() for place in states}, 0
    for planned in loop.plans(states[min(states)], *limits):
        # A cell that has diverged keeps its place in the batch, with another's arrays.
        live = [states[place if place in sound else min(sound)] for place in states]
        dense = loops.stack([loop.dense(state, planned) for state in live])
        for span in loop.spans(planned, cuts):
            outcomes = []
            for start in span[:: tuning.MASKED_ARRIVALS]:
                piece = range(start, span.stop)[: tuning.MASKED_ARRIVALS]
                dense, outcome = call(dense, loop.arguments(planned, piece))
                outcomes.append(outcome)
            losses, is_finite = zip(*jax.device_get(outcomes), strict=True)
            losses, is_finite = np.sum(losses, axis=0), np.all(is_finite, axis=0)
            for row, place in enumerate(states):
                if place not in sound or first_diverged(losses[row], is_finite[row]) is not None:
                    sound.pop(place, None)
                    continue
                served = loop.served(states[place], _row(dense, row), planned, span, losses[row])
                sound[place].append(served)
                states[place] = served.state
            if not sound or (held := held + count_bytes(dense)) > tuning.MAX_BYTES_SIDE_BY_SIDE:
                return {}
    return sound


@functools.partial(jax.jit, static_argnums=0)
def _mapped(kernel: Any, numbers: Any, dense: Any, shared: Any) -> Any:
    return jax.vmap(lambda *mapped: kernel(*mapped, *shared))(numbers, dense)


def _row(tree: Any, place: int) -> Any:
    return jax.tree.map(lambda rows: rows[np.int32(place)], tree)
