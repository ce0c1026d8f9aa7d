"""Simulations that differ only in numbers, trained in one `vmap`. It fills an accelerator."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from afl_sim.base.records import count_bytes
from afl_sim.core.counts import Row
from afl_sim.core.state import State
from afl_sim.drivers import loops, on_grid, options, tuning
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.scan.driver import Driver

Trained = list[tuple[State, Row | None]]  # all that `stream` would give


def is_worthwhile(engine: Engine) -> bool:
    is_alone = len(engine.choice.devices or ()) == 1 and not engine.parts.accountant
    return bool(
        engine.choice.batched
        and is_alone
        and options.is_worth_compiling(engine.parts, engine.kernels)
    )


def train(
    engines: Sequence[Engine], firsts: Sequence[State], rounds: int | None, time: float | None
) -> list[Trained | None]:
    """The engines share a schedule, data and seed. One that gets None has to train by itself.

    That is one that diverges, or whose kernel differs from all others', or all if memory is short.
    """
    drivers = [Driver(engine, is_masked=True) for engine in engines]
    results: list[Trained | None] = [None] * len(drivers)
    if not (planned := next(drivers[0].plans(firsts[0], rounds, time), None)):
        return results
    groups: dict[Any, dict[int, Any]] = {}
    for place, (driver, state) in enumerate(zip(drivers, firsts, strict=True)):
        arguments = driver.dense(state, planned), *driver.arguments(planned, range(0))
        kernel = driver.kernel.find(*arguments)
        groups.setdefault(kernel.func, {})[place] = kernel.args[0]
    for kernel, numbers in groups.items():
        if len(numbers) > 1:
            call = functools.partial(_mapped, kernel, loops.stack(list(numbers.values())))
            own = [drivers[place] for place in numbers], [firsts[place] for place in numbers]
            for place, steps in zip(numbers, _together(call, *own, rounds, time), strict=True):
                if steps is not None:
                    rows = on_grid.with_rows(engines[place], firsts[place], steps, rounds, time)
                    results[place] = Trained(rows)
    return results


def _together(
    call: Any, drivers: list[Driver], states: list[State], rounds: int | None, time: float | None
) -> list[Trained | None]:
    first, sound, held = drivers[0], {place: Trained() for place in range(len(drivers))}, 0
    for planned in first.plans(states[0], rounds, time):
        # A cell that has diverged keeps its place in the batch, with another's arrays.
        live = [states[place if place in sound else min(sound)] for place in range(len(states))]
        dense = loops.stack([first.dense(state, planned) for state in live])
        for span in first.spans(planned, every_round=False):
            infos = []
            for start in span[:: tuning.MASKED_ARRIVALS]:
                piece = range(start, span.stop)[: tuning.MASKED_ARRIVALS]
                dense, info = call(dense, first.arguments(planned, piece))
                infos.append(info)
            held, infos = held + count_bytes(dense), jax.device_get(infos)
            for place in list(sound):
                if any(first.first_diverged(_row(info, place)) is not None for info in infos):
                    del sound[place]
                    continue
                step = drivers[place].advance(states[place], _row(dense, place), planned, span)
                sound[place].append(step)
                states[place] = step[0]
            if not sound or held > tuning.MAX_BYTES_SIDE_BY_SIDE:
                return [None] * len(drivers)
    return [sound.get(place) for place in range(len(drivers))]


@functools.partial(jax.jit, static_argnums=0)
def _mapped(kernel: Any, numbers: Any, dense: Any, shared: Any) -> Any:
    return jax.vmap(lambda *own: kernel(*own, *shared))(numbers, dense)


def _row(tree: Any, place: int) -> Any:
    return jax.tree.map(lambda rows: rows[np.int32(place)], tree)
