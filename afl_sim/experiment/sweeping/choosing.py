"""Which of a name's candidates stands for it in a comparison."""

import dataclasses
import functools
import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from afl_sim.experiment import plots
from afl_sim.experiment.settings.config import Config, settings
from afl_sim.experiment.storage.results import Run
from afl_sim.experiment.sweeping.cells import SEEDS, Cell
from afl_sim.experiment.sweeping.moments import Moments
from afl_sim.experiment.sweeping.view import View
from afl_sim.models import summaries


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a cell ended."""

    cell: Cell
    folder: str
    status: str
    reason: str
    run: Run | None
    moments: Moments

    @functools.cached_property
    def metrics(self) -> Any | None:
        """Its rows at the common moments, if it has finished."""
        return self.moments.rows(self.run) if self.run and self.status == "finished" else None

    @property
    def config(self) -> Config:
        return self.run.config if self.run else self.cell.used

    @property
    def has_trained(self) -> bool:
        return self.metrics is not None and bool(self.metrics["round"].iloc[-1])

    @property
    def ended_by_test_set(self) -> bool:
        return self.reason.startswith("stop.accuracy")

    @property
    def has_skipped(self) -> bool:
        """Whether it only finished by leaving out updates or rounds that were not finite."""
        summary = self.run.summary if self.run and self.status == "finished" else {}
        return bool(summary.get("skipped_updates") or summary.get("skipped_rounds"))

    def final(self, column: str, last: int) -> float:
        """The mean of its last rows, or NaN if it has no such result."""
        if self.metrics is None or column not in self.metrics:
            return math.nan
        return float(self.metrics[column].to_numpy(float)[-last:].mean())

    def fault(self, column: str, last: int) -> str | None:
        """Why it has no result, in words that follow "3 of 4"."""
        if self.status != "finished":
            words = {"timeout": "timed out", "interrupted": "got interrupted"}
            return words.get(self.status, self.status)
        if self.metrics is None or column not in self.metrics:
            return f"had no {plots.words(column)}"
        if not math.isfinite(self.final(column, last)):
            return f"ended with no finite {plots.words(column)}"
        return None


def curves(group: Sequence[Outcome], column: str, last: int) -> list[Any]:
    """The rows of all its runs, or of none if one has no result: survivors would flatter it."""
    if any(outcome.fault(column, last) for outcome in group):
        return []
    return [outcome.metrics for outcome in group]


def finals(group: Sequence[Outcome], column: str, last: int) -> np.ndarray:
    """Each run's result, or none if one has no result."""
    has_all = curves(group, column, last)
    return np.array([outcome.final(column, last) for outcome in group] if has_all else [])


def default_metric(runs: Sequence[Container[str]]) -> str:
    """`runs` has each run's columns."""
    return "test_accuracy" if all("test_accuracy" in columns for columns in runs) else "test_loss"


def listed_metric(cells: Sequence[Cell]) -> str | None:
    """The first that `model.metrics` names, if all cells agree on it."""
    firsts = {tuple(summaries.listed(cell.config.model.metrics)[:1]) for cell in cells}
    return f"test_{first[0]}" if len(firsts) == 1 and (first := firsts.pop()) else None


def best(candidates: Sequence[list[Outcome]], column: str, sign: int, view: View) -> list[Outcome]:
    """The best by `column`, after those that lack a result or skipped updates are set back."""

    def merit(group: list[Outcome]) -> tuple[float, bool, float]:
        faults = (o.fault(column, view.last) or o.fault(str(view.metric), view.last) for o in group)
        sound = sum(not fault for fault in faults) / len(group)
        scores = finals(group, column, view.last)
        is_clean = not any(outcome.has_skipped for outcome in group)
        return sound, is_clean, sign * view.spread(scores)[0] if len(scores) else -math.inf

    return max(candidates, key=merit)


def is_ranked(candidates: Sequence[list[Outcome]], column: str, last: int) -> bool:
    """Whether anything speaks for one. At version 0, or by an unused setting, all are equal."""
    sound = [group for group in candidates if curves(group, column, last)]
    are_equal = len(sound) == len(candidates) > 1 and len(set(map(identity, sound))) == 1
    return not are_equal and any(outcome.has_trained for group in sound for outcome in group)


def identity(group: Sequence[Outcome]) -> tuple[int, ...]:
    """Equal for runs with the same bytes in all their rows."""
    files = [o.run.path / "metrics.jsonl" for o in group if o.run and o.has_trained]
    return tuple(hash(file.read_bytes()) for file in files)


def at_edges(candidates: Sequence[list[Outcome]], chosen: list[Outcome]) -> list[str]:
    """A sentence for each number that was tuned, and is best at an end of its grid."""
    tried, remarks = [settings(group[0].cell.config) for group in candidates], []
    for path, value in settings(chosen[0].cell.config).items():
        numbers = {values[path] for values in tried if type(values.get(path)) in (int, float)}
        if path in SEEDS or len(numbers) < 2 or type(value) not in (int, float) or not value:
            continue
        if value in (min(numbers), max(numbers)):
            end = "least" if value == min(numbers) else "largest"
            remarks.append(
                f"The best {path} for {chosen[0].cell.shown}, {value:g}, is the {end} that was "
                "tried. A better one may lie beyond it."
            )
    return remarks
