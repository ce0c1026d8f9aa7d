"""What a sweep's folder holds already: finished cells, and cells of other code or settings."""

import contextlib
import itertools
import logging
import pathlib
from collections.abc import Mapping, Sequence

from afl_sim.base import errors
from afl_sim.experiment.checkpointing import checkpoints
from afl_sim.experiment.running import runner
from afl_sim.experiment.settings.config import Config, clone
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.storage.changes import ChangedError
from afl_sim.experiment.storage.description import Description
from afl_sim.experiment.storage.folder import Folder
from afl_sim.experiment.sweeping import report
from afl_sim.experiment.sweeping.cells import Cell

_log = logging.getLogger(__name__)
_REPLACED = "replaced"  # no cell has this name, as each ends in its seed or a digest


def stored(cells: Sequence[Cell], root: Folder) -> dict[str, Description]:
    found = {cell.folder: _description(Folder(root.path / cell.folder)) for cell in cells}
    return {name: description for name, description in found.items() if description}


def _description(folder: Folder) -> Description | None:
    with contextlib.suppress(errors.InputError):  # a damaged cell fails, and the rest go on
        return folder.description()
    return None


def survey(
    calls: Sequence[tuple[Config, pathlib.Path]], reuse: Reuse, needs_report: bool
) -> tuple[set[pathlib.Path], dict[str, str]]:
    """The finished cells, and for each changed one the cause."""
    finished, changed = set(), {}
    for config, path in calls:
        if not (description := _description(folder := Folder(path))):
            continue
        try:
            checkpoints.latest(folder.checkpoints)
        except errors.InputError:
            continue
        strict = clone(config)
        strict.checkpoint.allow_changed_code = False  # one row would be of two codes
        try:
            if runner.is_finished(strict, folder, description, reuse, needs_report):
                finished.add(path)
        except errors.InputError as error:
            if not isinstance(change := error.__cause__ or error, ChangedError):
                raise
            changed[path.name] = change.cause
    return finished, changed


def require_leave(changed: Mapping[str, str], count: int, retrain: bool) -> None:
    if not retrain:
        name, cause = next(iter(changed.items()))
        advice = (
            f"`retrain=True` trains the {len(changed):,} changed of the {count:,} cells anew, and "
            f"moves their old folders into {_REPLACED}/. Or use a new `workdir`."
        )
        raise ChangedError(name, cause, advice)


def set_aside(changed: Mapping[str, str], root: Folder) -> None:
    """The old tables go with them, so that none passes for new if this call is cut short."""
    folders = (root.path / _REPLACED / str(number) for number in itertools.count(1))
    target = next(folder for folder in folders if not folder.exists())
    tables = [name for name in report.FILES if (root.path / name).exists()]
    with root.writing():
        target.mkdir(parents=True)
        for name in [*tables, *changed]:
            (root.path / name).rename(target / name)
    _log.info("%d changed cells train anew. Their old folders are in %s.", len(changed), target)
