"""What is settled before any cell trains, so that the cells can be compared."""

import contextlib
import dataclasses
import logging
import pathlib
from collections.abc import Sequence
from typing import Any

from afl_sim.base import errors
from afl_sim.core.columns import ROUND_COLUMNS
from afl_sim.experiment.settings.build import assemble
from afl_sim.experiment.settings.config import VALIDATION_FRACTION, Config, clone, with_brought
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.storage.description import as_json
from afl_sim.experiment.storage.folder import Folder
from afl_sim.experiment.storage.migrations import stored_settings
from afl_sim.experiment.sweeping import choosing, marks
from afl_sim.experiment.sweeping.cells import Cell
from afl_sim.experiment.sweeping.view import View

_log = logging.getLogger(__name__)
_VALIDATION = "data.validation_fraction"
_OF_PROBLEM = (
    "num_clients data.partition data.alpha data.shards_per_client privacy.epsilon privacy.delta "
    "privacy.noise_multiplier attack.name attack.fraction attack.clients attack.strength "
    "attack.speed"
)


def with_timed_steps(cells: Sequence[Cell]) -> list[Cell]:
    """Where the algorithms bring different local work, each step costs time, so none is free."""
    given, used = (
        [_local_work(own(cell.config)) for cell in cells] for own in (clone, with_brought)
    )
    is_open = (_has_clocks(c.config) and c.config.schedule.latency_per_step is None for c in cells)
    if not (all(is_open) and given.count(given[0]) == len(cells) > used.count(used[0])):
        return list(cells)
    _log.info("The algorithms differ in their steps, so the cells get schedule.latency_per_step.")
    completed = [dataclasses.replace(cell, config=clone(cell.config)) for cell in cells]
    for cell in completed:
        cell.config.schedule.latency_per_step = True
    return completed


def _has_clocks(config: Config) -> bool:
    return config.schedule.arrivals is config.schedule.delays is None


def check_axis(cells: Sequence[Cell], against: str) -> None:
    """Refuses an axis that some cell lacks, or on which more local work may come for free."""
    if against.startswith("bytes") and not all(_counts_bytes(cell.config) for cell in cells):
        problem = f"is {against}, which needs count_bytes or a bandwidth in every config."
        raise errors.ArgumentError("against", problem)
    works = [_local_work(with_brought(cell.config)) for cell in cells]
    differing = [path for work in works for path in work if work[path] != works[0].get(path)]
    if against != "time" or not differing:
        return
    for config in (cell.config for cell in cells):
        own = config.schedule
        if not _has_clocks(config) and own.latency_per_step is not False:
            choice = (
                f"false, since schedule.{'arrivals' if own.arrivals else 'delays'} fixes the times"
            )
        elif own.devices is None and own.latency_per_step is None:
            choice = "true if a job's time follows its steps, or to false if not"
        else:
            continue
        raise errors.InputError(
            f"The cells differ in {differing[0]} and are compared against time: set "
            f"schedule.latency_per_step to {choice}, or use --against=round."
        )


def check_metric(metric: str, cells: Sequence[Cell], reuse: Reuse) -> None:
    """Refuses a column that no cell will have."""
    known: set[str] = set()
    for config in {cell.name: cell.config for cell in cells}.values():
        columns = _columns(config, reuse)
        if columns is None or metric in columns:
            return
        known |= columns
    hint = errors.suggestion(metric, known)
    raise errors.ArgumentError("metric", f"must be one of {', '.join(sorted(known))}.{hint}")


def check_candidates(cells: Sequence[Cell], view: View, reuse: Reuse) -> None:
    """Refuses to tune what decides the score itself, since the easiest scoring would win."""
    for title, configs in _candidates(cells).items():
        first, *others = map(_problem, configs)
        differing = [path for path in first if any(own.get(path) != first[path] for own in others)]
        if differing == ["model.loss"]:
            found = [_columns(config, reuse) for config in configs]
            known = [columns for columns in found if columns]
            own = dataclasses.replace(view, metric=view.metric or choosing.default_metric(known))
            if not own.tuning(known)[0].endswith(("_loss", "grad_norm_sq")):
                continue
        if differing:
            raise errors.InputError(
                f"The candidates for {title} differ in {differing[0]}, so their scores cannot be "
                "ranked. Vary that setting, or give each value a name of its own."
            )


def _problem(config: Config) -> dict[str, Any]:
    values = as_json(config)
    found = marks.scoring(values, "validation_loss") | {k: values[k] for k in _OF_PROBLEM.split()}
    return found | {"privacy": config.privacy.clip is not None}


def with_validation(cells: Sequence[Cell], root: pathlib.Path) -> list[Cell]:
    """If the sweep tunes, every cell gets validation examples, so that all train on as many."""
    fractions = [cell.config.data.validation_fraction for cell in cells]
    if all(fractions) or not _candidates(cells):
        return list(cells)
    if any(f"{_VALIDATION}=" in cell.name + cell.tuned for cell in cells):
        raise errors.ArgumentError(_VALIDATION, "must be above 0 in a sweep that tunes.")
    fraction, completed = max(fractions) or VALIDATION_FRACTION, []
    for cell in cells:
        config = cell.config
        if not config.data.validation_fraction:
            if _is_stored_without_validation(root / cell.folder):
                raise errors.InputError(
                    f"{root} holds runs with {_VALIDATION}=0, which could only be tuned on the "
                    "test set. Its runs and tables stay as they are: use a new --workdir."
                )
            config = clone(config)
            config.data.validation_fraction = fraction
        completed.append(dataclasses.replace(cell, config=config))
    _log.info("To tune without the test set, the cells get %s=%g.", _VALIDATION, fraction)
    return completed


def _candidates(cells: Sequence[Cell]) -> dict[str, list[Config]]:
    """For each name with several candidates, a config of each."""
    by_name: dict[str, dict[str, Config]] = {}
    for cell in cells:
        by_name.setdefault(cell.title, {}).setdefault(cell.tuned, cell.config)
    return {name: list(own.values()) for name, own in by_name.items() if len(own) > 1}


def _is_stored_without_validation(path: pathlib.Path) -> bool:
    with contextlib.suppress(errors.InputError):  # a damaged cell will report that itself
        if stored := Folder(path).description():
            return not stored_settings(stored)[_VALIDATION]
    return False


def _counts_bytes(config: Config) -> bool:
    rates = config.schedule.upload, config.schedule.download, config.schedule.devices
    return config.count_bytes or any(rate is not None for rate in rates)


def _local_work(config: Config) -> dict[str, int]:
    """The settings that decide the number of steps in a job."""
    client = config.client
    if client.epochs is None:
        return {"client.steps": client.steps}
    return {"client.epochs": client.epochs, "client.batch_size": client.batch_size}


def _columns(config: Config, reuse: Reuse) -> set[str] | None:
    """The columns of numbers that a run will have, if that can be told beforehand."""
    try:
        sim = assemble(config, reuse).simulation
        row = sim.evaluate(sim.init())
    except Exception:  # the cell will report that itself, or its report needs an arrival
        return None
    return {*ROUND_COLUMNS, *(name for name, value in row.items() if not isinstance(value, list))}
