"""What a run folder has to know of a simulation, beside what its users do.

The package `experiment` asks here, so that a simulation's insides can change without it.
"""

from typing import Any

import jax
import numpy as np

from afl_sim.core import CLIENTS, Row
from afl_sim.drivers import memory, traces
from afl_sim.features.privacy import account_of
from afl_sim.features.skipping import skipping
from afl_sim.simulation import needs
from afl_sim.simulation.facade import Simulation
from afl_sim.simulation.state import State


class Facts:
    def __init__(self, sim: Simulation) -> None:
        built, scorer = sim._built, sim._evaluator.scorer
        self.model = built.star.model  # the first parameters and statistics
        self.frozen, self.device = built.star.training.task.frozen, sim._engine.device.device_kind
        self.is_personal = scorer.is_personal  # clients are scored with models of their own
        self.summaries = list(scorer.summaries)  # the metrics of the whole set
        self.eval_batch_size = scorer.batch_size
        self.job_bytes, self.attack = built.job_bytes, built.attack
        self.passes = built.needs[1:]  # over a client's examples, in a job and in a step
        self.has_server_model = needs.has_server_model(built.star.training, self.model)
        network = built.star.network
        self.tree, self.peers = getattr(network, "tree", None), getattr(network, "peers", None)
        self.may_amplify = bool(built.accountant and built.accountant.may_amplify)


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
    by_size = np.argsort(-found["examples"], kind="stable")[:sites].tolist()
    largest = [client for client in by_size if found["examples"][client]]
    return found, dict(zip(largest, sim._evaluator.jackknife(scores, largest, parts), strict=True))


def peak_memory(sim: Simulation, versions: int, clients_seen: int) -> float:
    return memory.peak(sim._engine, versions, clients_seen)


def state_memory(sim: Simulation) -> Any:
    """`state -> its size`, which is asked at every step."""
    sizes = memory.footprint(sim.spec)
    return lambda state: sizes.state(len(state.versions.entries), len(state.nodes[CLIENTS].entries))


def planned_epsilons(sim: Simulation, rounds: int, time: float | None) -> np.ndarray | None:
    """Each client's at the first of those limits, if the simulation is private."""
    accountant: Any = sim._built.accountant
    return accountant.of_clients(accountant.forecast(rounds, time)) if accountant else None


def spent(sim: Simulation, state: State) -> Row:
    """With privacy for each example, the server has also seen what came after the last row."""
    accountant: Any = sim._built.accountant
    is_local = accountant and accountant.privacy.unit == "example"
    return accountant.columns(account_of(state.ledger)) if is_local else {}


def traced(sim: Simulation, computation: str, batch_size: int) -> list[Any]:
    """The `job`, the `server` or the `evaluation`, as JAX sees it."""
    star = sim._built.star
    # A resume may turn skipping on.
    spec = star.replace(features=tuple(f for f in star.features if f is not skipping)).spec
    if computation == "job":
        return [jax.jit(star.training.initial_kept).trace(*star.model), *traces.of_workers(spec)]
    if computation == "server":
        added = {name: x for name, x in spec.consts.items() if name not in star.training.consts}
        return traces.of_rules(spec) + [jax.jit(lambda: added).trace()] * bool(added)
    return [sim._evaluator.scorer.trace(spec, batch_size, personally=True)]
