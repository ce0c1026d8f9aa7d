"""Many runs in one folder, and their comparison."""

import contextlib
import dataclasses
import itertools
import logging
import pathlib
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from afl_sim.base import errors, tables
from afl_sim.base.declarations import WORK
from afl_sim.drivers.sharing import SweepCache
from afl_sim.experiment.running import runner
from afl_sim.experiment.settings.build import assemble
from afl_sim.experiment.settings.config import Config, clone, tagged
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.storage.description import as_json, with_earlier_defaults
from afl_sim.experiment.storage.folder import Folder
from afl_sim.experiment.storage.results import Run
from afl_sim.experiment.sweeping import budgets, fairness, folders, report, slurm, workers
from afl_sim.experiment.sweeping.cells import Cell
from afl_sim.experiment.sweeping.choosing import Outcome, listed_metric
from afl_sim.experiment.sweeping.differences import differences
from afl_sim.experiment.sweeping.moments import Moments
from afl_sim.experiment.sweeping.view import View
from afl_sim.simulation import inspection

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger(__name__)
_MARK = ".sweep"
_OF_NO_PLAN = "client.", "algorithm.", "privacy."  # but for the work, and the method's policy
_Call = tuple[Config, pathlib.Path]
_Results = dict[pathlib.Path, tuple[str, str]]  # each cell's status and reason


def run_sweep(
    configs: Sequence[Config] | Mapping[str, Config | Sequence[Config]],
    workdir: tables.Path,
    *,
    against: str = "time",
    target: float | None = None,
    slurm: Mapping[str, Any] | None = None,
    metric: str | None = None,
    last: int = 1,
    band: str = "range",
    center: str = "mean",
    yscale: str | None = None,
    minimize: bool | None = None,
    retrain: bool = False,
) -> "pd.DataFrame":
    """Runs what is missing of each config in a folder of its own, and writes the comparison.

    Args:
        configs: a list, in which configs that differ only in seeds are averaged. Or such lists by
            name; where one differs in more than seeds, its best setting stands for the name. That
            is chosen on `metric` or, if that is of the test set, on validation examples, which
            are held out of every cell if all names are tuned.
        workdir: holds the run folders, the picture and the tables.
        against: the picture's axis: `time`, `arrivals`, `round`, `bytes`, `bytes_up` or
            `bytes_down`.
        target: the value whose first reaching is tabled. By default, one that all end above.
        slurm: runs a job array, with these parameters of submitit's `SlurmExecutor`.
        metric: the column to compare. By default the first that `model.metrics` lists, or else
            `test_accuracy`, or else `test_loss`.
        last: a run's result is the mean over this many of the last common evaluations.
        band: what the picture shows of the seeds: their `range`, `deviation` or `quartiles`.
        center: the `mean` or the `median` of the seeds, in the picture, the tables and the tuning.
        yscale: of the picture: `linear` or `log`.
        minimize: whether less of `metric` is better. By default its name decides.
        retrain: trains those cells anew whose code, settings or data have changed, and moves their
            folders into `replaced`. Otherwise such a sweep is refused.

    Returns:
        A row for each cell, with its `folder`, `status`, last `round` and result.
    """
    if isinstance(configs, Mapping):
        lists = {str(k): [v] if isinstance(v, Config) else list(v) for k, v in configs.items()}
        cells = [
            Cell(name, tuned, config)
            for name, group in lists.items()
            for tuned, config in zip(differences(group), group, strict=True)
        ]
    else:
        configs = list(configs)
        named = zip(differences(configs), configs, strict=True)
        cells = [Cell(name, "", config, is_derived=True) for name, config in named]
    view = View(against, target, metric, last, band, center, yscale, minimize)
    errors.BOOLEAN.check(retrain=retrain)
    return run_cells(cells, workdir, view, slurm, retrain)


def run_cells(
    cells: Sequence[Cell],
    workdir: tables.Path,
    view: View,
    slurm_parameters: Mapping[str, Any] | None,
    retrain: bool,
    arguments: Sequence[str] | None = None,
) -> "pd.DataFrame":
    """With the `arguments` of the command, further processes may help."""
    array_parameters = None if slurm_parameters is None else slurm.parse(slurm_parameters)
    names = [cell.folder for cell in cells]
    if not names:
        raise errors.InputError("The sweep has no configs.")
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise errors.InputError(f"The sweep has the cell {twice} more than once.")
    root, reuse = Folder(workdir), Reuse(SweepCache())
    stored = folders.stored(cells, root)
    cells, view = _settled(cells, view, stored)
    fairness.check_names(cells, reuse)
    fairness.check_candidates(cells, view, reuse)
    _check_budgets(cells, view, stored, reuse)
    if view.metric:
        fairness.check_metric(view.metric, cells, reuse)
    elif view.target is not None and not (model := cells[0].config.model).task and not model.loss:
        errors.FRACTION.check(target=view.target)  # of an accuracy
    with root.writing():
        if not (root.path / _MARK).exists() and root.path.exists() and any(root.path.iterdir()):
            raise errors.InputError(f"{root.path} is not empty and holds no sweep.")
        root.path.mkdir(parents=True, exist_ok=True)
        if not (root.path / _MARK).exists():
            (root.path / _MARK).touch()
    with root.locked():
        calls = _calls(cells, root)
        # All are checked first, so that a sweep that is refused changes nothing.
        finished, changed = folders.survey(calls, reuse, needs_report=view.metric is not None)
        if changed:
            folders.require_leave(changed, len(cells), retrain)
            kept = {name: found for name, found in stored.items() if name not in changed}
            _check_budgets(cells, view, kept, reuse)
            folders.set_aside(changed, root)
        todo = [(config, path) for config, path in calls if path not in finished]
        if array_parameters is not None and todo:
            ended = slurm.run_array(_run_cell, todo, root.path / "slurm", array_parameters)
            results = {path: result for (_, path), result in zip(todo, ended, strict=True)}
        else:
            results = _run_with_workers(calls, todo, reuse, arguments)
        outcomes, moments = [], Moments.common_to(cells)
        for cell, (_, path) in zip(cells, calls, strict=True):
            status, reason = results.get(path) or ("finished", Run(path).summary["reason"])
            if status != "finished":
                _log.warning("%s: %s: %s", path.name, status, reason)
            run = None if status == "failed" else Run(path)
            outcomes.append(Outcome(cell, path.name, status, reason, run, moments))
        with root.writing():
            return report.write(outcomes, root.path, view)


def run_share(
    cells: Sequence[Cell], workdir: tables.Path, view: View, share: int, count: int
) -> None:
    """As a helper of another process, which holds the folder and has checked the cells."""
    calls = _calls(_settled(cells, view, {})[0], Folder(workdir))
    ours = itertools.chain(*_groups(calls)[share::count])
    _run_here([call for call in ours if not call[1].exists()], Reuse(SweepCache()))


def _settled(cells: Sequence[Cell], view: View, stored: fairness.Stored) -> tuple[list[Cell], View]:
    view = dataclasses.replace(view, metric=view.metric or listed_metric(cells))
    return list(cells) if view.tunes_on_metric else fairness.with_validation(cells, stored), view


def _check_budgets(
    cells: Sequence[Cell], view: View, stored: fairness.Stored, reuse: Reuse
) -> None:
    """With the defaults that each cell will really have."""
    fairness.check_releases(cells, stored)
    as_begun = [
        dataclasses.replace(cell, config=with_earlier_defaults(cell.config, stored[cell.folder]))
        if cell.folder in stored
        else cell
        for cell in cells
    ]
    budgets.check(as_begun, view.against, reuse)


def _calls(cells: Sequence[Cell], root: Folder) -> list[_Call]:
    """Without plots unless a config asks: they would take most of a small cell's time."""
    calls = [(clone(cell.config), root.path.absolute() / cell.folder) for cell in cells]
    for config, _ in calls:
        config.plots = bool(config.plots)
    return calls


def _groups(calls: list[_Call]) -> list[list[_Call]]:
    """Of the cells that can share their data and plans."""
    groups: dict[str, list[_Call]] = {}
    for config, path in calls:
        values, decide = as_json(config), (*tagged(WORK), "algorithm.name")
        shared = {k: v for k, v in values.items() if k in decide or not k.startswith(_OF_NO_PLAN)}
        groups.setdefault(repr(shared), []).append((config, path))
    return list(groups.values())


def _run_with_workers(
    calls: list[_Call], todo: list[_Call], reuse: Reuse, arguments: Sequence[str] | None
) -> _Results:
    """What a helper leaves undone, or fails at, is run here, where its message can be shown."""
    new = {path for _, path in todo if not path.exists()}
    if not arguments or (count := workers.size(len(new))) == 1 or not _is_small(todo[0][0], reuse):
        return _run_here(todo, reuse)
    theirs = new - {path for group in _groups(calls)[::count] for _, path in group}
    _log.info("%d of the cells run in other processes, to use %d cores.", len(theirs), count)
    with workers.helping(arguments, count):
        results = _run_here([call for call in todo if call[1] not in theirs], reuse)
    for path in theirs:
        if (summary := Folder(path).summary()) and summary["status"] != "interrupted":
            results[path] = summary["status"], summary["reason"]
    return results | _run_here([call for call in todo if call[1] not in results], reuse)


def _is_small(config: Config, reuse: Reuse) -> bool:
    with contextlib.suppress(Exception):  # the cell will report that itself
        if jax.default_backend() == "cpu":
            return inspection.is_compiled(assemble(config, reuse).simulation)
    return False


def _run_here(todo: list[_Call], reuse: Reuse) -> _Results:
    results: _Results = {}
    for config, path in itertools.chain(*_groups(todo)):
        _log.info("Cell %d of %d: %s", len(results) + 1, len(todo), path.name)
        results[path] = _run_cell(config, path, reuse)
    return results


def _run_cell(config: Config, path: pathlib.Path, reuse: Reuse | None = None) -> tuple[str, str]:
    try:
        run = runner.execute(config, Folder(path), time.monotonic(), reuse=reuse)
    except errors.DivergenceError as error:
        return "diverged", str(error)
    except errors.InputError as error:
        return "failed", str(error)
    except Exception as error:
        traceback.print_exc()
        return "failed", repr(error)
    return run.summary["status"], run.summary["reason"]
