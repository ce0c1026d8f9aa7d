"""Before any cell trains: all get the same budget, in a unit of time that the user has chosen."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from afl_sim.base import errors
from afl_sim.base.declarations import KEEPS_ROUNDS, ROUND_SIZE
from afl_sim.experiment.settings import idle
from afl_sim.experiment.settings.build import assemble, make_algorithm
from afl_sim.experiment.settings.config import Config, clone, is_given, tagged
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.storage.description import as_json
from afl_sim.experiment.sweeping.cells import Cell
from afl_sim.simulation import inspection
from afl_sim.simulation.needs import HOOKS
from afl_sim.timing.events import UnansweredError

_OF_TIME = "schedule.", "topology.edge_", "topology.by_speed"


def check(cells: Sequence[Cell], against: str, reuse: Reuse) -> None:
    """One line asks for all that is missing."""
    if against.startswith("bytes") and not all(idle.counts_bytes(cell.used) for cell in cells):
        problem = f"is {against}, which needs count_bytes or a bandwidth in every config."
        raise errors.ArgumentError("against", problem)
    for path in ("stop.rounds", "stop.time"):
        limits = [{path: getattr(cell.used.stop, path.removeprefix("stop."))} for cell in cells]
        if _differing(limits) and not all(path in cell.varied for cell in cells):
            raise errors.InputError(f"The cells differ in {path}. Give all of them the same stop.")
    if _differing([{"eval_interval": cell.used.eval_interval} for cell in cells]):
        raise errors.InputError("The cells differ in eval_interval. Give all of them the same.")
    if against == "round":  # which is then the budget that was asked for
        return
    questions = [*_of_rounds(cells, against, reuse), *_of_local_work(cells, against, reuse)]
    if questions:
        listed = "; and in ".join(questions)
        raise errors.InputError(f'The cells differ in {listed}. Or use `against="round"`.')


def _differing(facts: Sequence[dict[str, Any]]) -> str | None:
    """The first name with two values, among those facts that have it."""
    first: dict[str, Any] = {}
    return next((k for row in facts for k, v in row.items() if first.setdefault(k, v) != v), None)


def _of_rounds(cells: Sequence[Cell], against: str, reuse: Reuse) -> Iterator[str]:
    kinds = list({(cell.name, cell.tuned): cell for cell in cells}.values())
    path = _differing([_round(cell.used, against) for cell in kinds])
    if not path and against == "time":
        path = _differing([_time_of_work(cell, reuse) for cell in kinds])
    by_rounds = [cell for cell in cells if cell.used.stop.rounds is not None]
    has_bandwidth = any(idle.has_bandwidth(cell.used) for cell in kinds)
    if not path and against == "time" and by_rounds and has_bandwidth:
        path = _differing([_transfers(cell.config, reuse) for cell in kinds])
    if not path:
        return
    patient = (c for c in cells if c.used.stop.patience and c.used.stop.time is None)
    cut_short = (cell for cell in by_rounds if _may_end_by_rounds(cell, reuse))
    if cut := next(itertools.chain(patient, cut_short), None):
        steps = ["stop.time"] * (cut.used.stop.time is None)
        steps += ["stop.rounds=None"] * is_given(cut.config, "stop.rounds")
        yield f"{path}, so equal rounds are no equal budget: set {' and '.join(steps)}"
    for used in (cell.used for cell in kinds if not cell.used.eval_interval):
        if used.stop.patience or (used.eval_every > 1 and against == "time"):
            setting = "stop.patience" if used.stop.patience else "eval_every"
            yield f"{path}, so {setting} would count unequal rounds: set eval_interval"
            break


def _round(used: Config, against: str) -> dict[str, Any]:
    """The settings that decide a round's arrivals and, against time, how long it takes."""
    values = as_json(used)
    if against != "time":
        return {path: values[path] for path in tagged(ROUND_SIZE)}
    paths = [*tagged(ROUND_SIZE), *(path for path in values if path.startswith(_OF_TIME))]
    unused = {*tagged(KEEPS_ROUNDS), *idle.find(used)}
    found = {k: values[k] for k in [*paths, "num_clients"] if k not in unused}
    found["attack.speed"] = used.attack.speed if used.attack.name else 1
    if used.schedule.latency_per_step or used.schedule.devices:
        found |= _local_work(used)
    return found | ({"client.batch_size": used.client.batch_size} if used.schedule.devices else {})


def _transfers(config: Config, reuse: Reuse) -> dict[str, Any]:
    with contextlib.suppress(errors.InputError):  # the cell will report that itself
        sim = assemble(config, reuse).simulation
        if sim.schedule.traits.has_transfers or sim.algorithm.baseline:
            return {
                "the bytes that a job sends": (
                    inspection.Facts(sim).job_bytes,
                    sim.algorithm.gossip,
                )
            }
    return {}


def _may_end_by_rounds(cell: Cell, reuse: Reuse) -> bool:
    stop = cell.used.stop
    if stop.time is None or stop.rounds is None:
        return True
    try:
        schedule = assemble(cell.config, reuse).simulation.schedule
        return len(schedule.statistics(stop.rounds, time=stop.time).commit_time) == stop.rounds
    except UnansweredError:
        return True
    except errors.InputError:  # the cell will report that itself
        return False


def _of_local_work(cells: Sequence[Cell], against: str, reuse: Reuse) -> Iterator[str]:
    """More of it may come for free, or not, and that decides who wins."""
    kinds = {(cell.name, cell.tuned): cell for cell in cells}.values()
    facts = (_local_work(cell.used) | _extra_work(cell, reuse) for cell in kinds)
    if against != "time" or not (path := _differing(list(facts))):
        return
    for schedule in (cell.config.schedule for cell in cells):
        is_fixed = schedule.arrivals or schedule.delays is not None
        if is_fixed and schedule.latency_per_step is not False:
            source = "arrivals" if schedule.arrivals else "delays"
            choice = f"false, since schedule.{source} fixes the times"
        elif schedule.devices is None and schedule.latency_per_step is None:
            choice = "true if each step takes time, or to false if all jobs take as long"
        else:
            continue
        yield f"{path}: set schedule.latency_per_step to {choice}"
        return


def _time_of_work(cell: Cell, reuse: Reuse) -> dict[str, Any]:
    schedule, found = cell.used.schedule, dict[str, Any]()
    with contextlib.suppress(errors.InputError):  # the cell will report that itself
        found["algorithm.widths"] = make_algorithm(clone(cell.used)).widths
    return found | (
        _extra_work(cell, reuse) if schedule.latency_per_step or schedule.devices else {}
    )


def _extra_work(cell: Cell, reuse: Reuse) -> dict[str, Any]:
    with contextlib.suppress(errors.InputError):  # the cell will report that itself
        client, passes = make_algorithm(clone(cell.used)).client, (0.0, 0.0)
        if any(getattr(client, name) for name in HOOKS):
            passes = inspection.Facts(assemble(cell.config, reuse).simulation).passes
        return {"client.cost": client.cost, "their passes over a client's examples": passes}
    return {}


def _local_work(config: Config) -> dict[str, Any]:
    """The settings that decide the number of steps in a job."""
    client = config.client
    if client.epochs is None:
        return {"client.epochs": None, "client.steps": client.steps}
    return {"client.epochs": client.epochs, "client.batch_size": client.batch_size}
