"""What a run folder has to know of a simulation, beside what its users do.

The package `experiment` asks here, so that a simulation's insides can change without it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from afl_sim.aggregators.attacks import Attack
from afl_sim.base.records import Tree
from afl_sim.core import CLIENTS, Row
from afl_sim.drivers import memory, traces
from afl_sim.drivers.scan import side_by_side
from afl_sim.features.skipping import skipping
from afl_sim.simulation import streaming
from afl_sim.simulation.facade import Simulation
from afl_sim.simulation.state import State

Trained = list[tuple[State, Row | None]]  # all that `stream` would give


class Facts(NamedTuple):
    model: tuple[Tree, Tree]  # the first parameters and statistics
    frozen: Tree
    is_personal: bool  # whether clients are scored with models of their own
    summaries: list[str]  # the metrics of the whole set
    eval_batch_size: int
    job_bytes: tuple[int, int] | None
    attack: Attack | None
    may_amplify: bool
    device: str


def facts(sim: Simulation) -> Facts:
    built, scorer = sim._built, sim._evaluator.scorer
    return Facts(
        built.star.model,
        built.star.training.task.frozen,
        scorer.is_personal,
        list(scorer.summaries),
        scorer.batch_size,
        built.job_bytes,
        built.attack,
        bool(built.accountant and built.accountant.may_amplify),
        sim._engine.device.device_kind,
    )


def execution(sim: Simulation) -> str:
    """How `run` trains, in a few words. Asking also finds the faults of a user's rule."""
    _ = sim._engine.rules_have_effects
    return str(sim._engine)


def is_compiled(sim: Simulation) -> bool:
    return sim._engine.compiled


def require_accuracy(sim: Simulation, setting: str) -> None:
    sim._evaluator.scorer.require_accuracy(sim.spec, setting)


def row(sim: Simulation, state: State) -> Row:
    """That of the state's last round."""
    return sim._evaluator.row(state)


def by_client(sim: Simulation, state: State, sites: int, parts: int) -> tuple[Row, dict[int, Any]]:
    """Each client's metrics, and a jackknife with that many `parts` for the largest `sites`."""
    found, scores = sim._evaluator.by_client(state)
    sizes = found["examples"]
    largest = [
        client for client in np.argsort(-sizes, kind="stable")[:sites].tolist() if sizes[client]
    ]
    return found, dict(zip(largest, sim._evaluator.jackknife(scores, largest, parts), strict=True))


def peak_memory(sim: Simulation, versions: int, clients_seen: int) -> float:
    return memory.peak(sim._engine, versions, clients_seen)


def state_memory(sim: Simulation) -> Any:
    """`state -> its size`, which is asked at every step."""
    sizes = memory.footprint(sim.spec)
    return lambda state: sizes.state(len(state.versions.entries), len(state.nodes[CLIENTS].entries))


def planned_epsilons(sim: Simulation, rounds: int) -> np.ndarray | None:
    """Each client's after that many rounds, if the simulation is private."""
    accountant = sim._built.accountant
    return accountant.of_clients(accountant.forecast(rounds, None)) if accountant else None


def traced(sim: Simulation, computation: str, batch_size: int) -> list[Any]:
    """The `job`, the `server` or the `evaluation`, as JAX sees it."""
    star = sim._built.star
    # A resume may turn skipping on.
    spec = star.replace(features=tuple(f for f in star.features if f is not skipping)).spec
    if computation == "job":
        return [jax.jit(star.training.initial_kept).trace(*star.model), *traces.of_workers(spec)]
    if computation == "server":
        return traces.of_rules(spec)
    return [sim._evaluator.scorer.trace(spec, batch_size, personally=True)]


def may_train_side_by_side(sim: Simulation) -> bool:
    return side_by_side.is_worthwhile(sim._engine)


def train_side_by_side(
    sims: Sequence[Simulation], limits: streaming.Limits
) -> list[Trained | None]:
    """They share a schedule, data and seed. One that gets None has to train by itself."""
    firsts, cuts = (
        [sim.init() for sim in sims],
        functools.partial(streaming.cuts, sims[0]._evaluator, False),
    )
    served = side_by_side.train([sim._engine for sim in sims], firsts, limits, cuts)

    def steps(place: int, sim: Simulation) -> Trained:
        drivers = sim._engine, sim._evaluator, lambda *_: served[place]
        return list(streaming.from_loop(*drivers, firsts[place], limits))

    return [steps(place, sim) if place in served else None for place, sim in enumerate(sims)]
