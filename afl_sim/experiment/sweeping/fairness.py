"""Before any cell trains: each is what its name says, and none is favoured."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence

from afl_sim.base import errors
from afl_sim.experiment.settings import idle, methods
from afl_sim.experiment.settings.build import assemble
from afl_sim.experiment.settings.config import VALIDATION_FRACTION, Config, clone, settings
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.storage.description import Description, is_open
from afl_sim.experiment.storage.migrations import stored_settings
from afl_sim.experiment.sweeping import choosing, marks
from afl_sim.experiment.sweeping.cells import Cell, settings_in
from afl_sim.experiment.sweeping.view import View
from afl_sim.features.rounds import COLUMNS as ROUND_COLUMNS

_log = logging.getLogger(__name__)
_VALIDATION = "data.validation_fraction"
Stored = Mapping[str, Description]  # of the cells that have begun, by their folders


def check_names(cells: Sequence[Cell], reuse: Reuse) -> None:
    kinds = list({(cell.name, cell.tuned): cell for cell in cells}.values())
    titles = list({cell.name: cell.title for cell in cells}.values())
    for twice in (title for title in titles if titles.count(title) > 1):
        raise errors.InputError(f"The sweep has the row {twice} more than once.")
    if len({cell.used.algorithm.name for cell in kinds}) > 1:
        for cell in filter(_replaces_its_namesake, kinds):
            raise errors.InputError(
                f"algorithm.aggregator would replace the rule of {cell.used.algorithm.name} too. "
                'Give yours a name in its place: config.algorithm.methods = {"mine": rule}.'
            )
    for cell in (cell for cell in kinds if "algorithm.name" in cell.varied):
        rule = cell.used.algorithm
        takes = {*methods.OF_EVERY_ALGORITHM, *methods.settings(rule.name, rule.methods)}
        for path, value in settings(cell.config).items():
            if value is not None and path.removeprefix("algorithm.") not in (path, *takes):
                raise errors.ArgumentError(
                    path, f"is not used by {rule.name}. Give it only to the rows that have it."
                )
    causes: dict[str, list[idle.Cause | None]] = {}
    for cell in kinds:
        paths, used = {*cell.varied, *settings_in(cell.tuned)}, cell.used
        if any(map(idle.needs_the_data, paths)):
            with contextlib.suppress(errors.InputError):  # the cell will report that itself
                used = assemble(cell.config, reuse).config
        for path in sorted(paths):
            causes.setdefault(path, []).append(idle.find(used).get(path))
    for path, found in causes.items():
        if found[0] and all(found):
            raise errors.InputError(
                f"The cells differ in {path}, which has no effect {found[0].where}."
            )


def _replaces_its_namesake(cell: Cell) -> bool:
    rule = cell.config.algorithm
    is_named = rule.name == cell.name or "algorithm.name" in cell.varied | settings_in(cell.tuned)
    return bool(rule.aggregator and rule.name and is_named)


def check_releases(cells: Sequence[Cell], stored: Stored) -> None:
    """Refuses new cells beside ones that keep an earlier release's default, if they would not."""
    new = [cell for cell in cells if cell.folder not in stored]
    earlier = [(c, stored.get(c.folder, {}).get("earlier_defaults", {})) for c in cells]
    kept = {k: x for cell, found in earlier for k, x in found.items() if is_open(cell.config, k)}
    for path, value in kept.items():
        if any(is_open(cell.config, path) for cell in new):
            raise errors.InputError(
                f"The stored cells keep {path}={value} from an earlier release, and new ones would "
                "not. Set that for all, or use a new `workdir`."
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
    for group in _candidates(cells).values():
        title, configs = group[0].shown, [cell.config for cell in group]
        if any(config.stop.accuracy for config in configs):
            problem = (
                "would end each candidate by the test set. Give it as `target`, and stop by time."
            )
            raise errors.ArgumentError("stop.accuracy", problem)
        first, *others = (marks.problem(cell.used) for cell in group)
        differing = [k for k in first if any(other.get(k) != first[k] for other in others)]
        if differing == ["model.loss"]:
            found = [_columns(config, reuse) for config in configs]
            known = [columns for columns in found if columns]
            metric = view.metric or choosing.default_metric(known)
            column, _ = dataclasses.replace(view, metric=metric).tuning(known)
            if not column.endswith(("_loss", "grad_norm_sq")):
                continue
        if differing:
            raise errors.InputError(
                f"The candidates for {title} differ in {differing[0]}, so their scores cannot be "
                "ranked. Vary that setting, or give each value a name of its own."
            )


def with_validation(cells: Sequence[Cell], stored: Stored) -> list[Cell]:
    """If every row is tuned, each holds the same share out. If only some are, the user says so."""
    fractions, tuned = [cell.used.data.validation_fraction for cell in cells], _candidates(cells)
    if all(fractions) or not tuned:
        return list(cells)
    if any(f"{_VALIDATION}=" in cell.name + cell.tuned for cell in cells):
        raise errors.ArgumentError(_VALIDATION, "must be above 0 in a sweep that tunes.")
    lacking = [cell for cell in cells if not cell.used.data.validation_fraction]
    for cell in lacking:
        if cell.folder in stored and not stored_settings(stored[cell.folder])[_VALIDATION]:
            raise errors.InputError(
                f"The stored runs have {_VALIDATION}=0, and could only be tuned on the test set. "
                "They and their tables stay as they are: use a new `workdir`."
            )
    for cell in lacking:
        if cell.name not in tuned or set(fractions) - {0, VALIDATION_FRACTION}:
            raise errors.InputError(
                f"Tuning holds examples out, so {cell.shown} would train on others than the rest. "
                f"Set {_VALIDATION}={max(fractions) or VALIDATION_FRACTION:g} for all."
            )
    _log.info(
        "To tune without the test set, the cells get %s=%g.", _VALIDATION, VALIDATION_FRACTION
    )
    completed = [dataclasses.replace(cell, config=clone(cell.config)) for cell in cells]
    for cell in completed:
        cell.config.data.validation_fraction = VALIDATION_FRACTION
    return completed


def _candidates(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    """For each name with several candidates, a cell of each."""
    by_name: dict[str, dict[str, Cell]] = {}
    for cell in cells:
        by_name.setdefault(cell.name, {}).setdefault(cell.tuned, cell)
    return {name: list(group.values()) for name, group in by_name.items() if len(group) > 1}


def _columns(config: Config, reuse: Reuse) -> set[str] | None:
    """The columns of numbers that a run will have, if that can be told beforehand."""
    try:
        sim = assemble(config, reuse).simulation
        row = sim.evaluate(sim.init())
    except Exception:  # the cell will report that itself, or its report needs an arrival
        return None
    return {*ROUND_COLUMNS, *(name for name, value in row.items() if not isinstance(value, list))}
