"""Which of a name's candidates stands for it in a comparison."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from afl_sim.experiment.settings.config import settings
from afl_sim.experiment.storage.results import Run
from afl_sim.experiment.sweeping.cells import SEEDS, Cell

_LOWER_IS_BETTER = {"loss", "mse", "mae", "rmse", "error", "perplexity"}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a cell ended."""

    cell: Cell
    folder: str
    status: str
    reason: str
    run: Run | None

    @functools.cached_property
    def metrics(self) -> Any | None:
        """Its rows, if it has finished and has any."""
        finished = self.run and self.status == "finished" and len(self.run.metrics)
        return self.run.metrics if self.run and finished else None


def curves(group: Sequence[Outcome], column: str) -> list[Any]:
    return [o.metrics for o in group if o.metrics is not None and column in o.metrics]


def finals(group: Sequence[Outcome], column: str, last: int) -> np.ndarray:
    """For each finished run, the mean of its last rows."""
    return np.array([rows[column].to_numpy(float)[-last:].mean() for rows in curves(group, column)])


def direction(column: str) -> int:
    """1 if more is better, -1 if less is, and 0 if the name does not say."""
    words = set(column.split("_"))
    if "std" in words:
        return 0
    return -1 if words & _LOWER_IS_BETTER else int("accuracy" in words)


def default_metric(outcomes: Sequence[Outcome]) -> str:
    return _first_in_all(outcomes, ["test_accuracy", "test_loss"])


def tuning_column(outcomes: Sequence[Outcome], metric: str) -> str:
    """The validation examples' counterpart of `metric` if there are any, and else `metric`."""
    kind, _, name = metric.partition("_")
    name = name.rpartition("_")[0] if kind == "client" else name
    own = [f"validation_{name}"] * bool(
        direction(metric) and kind in ("test", "client", "validation")
    )
    order = [*own, "validation_accuracy", "validation_loss", *[metric] * abs(direction(metric))]
    return _first_in_all(outcomes, [*order, "test_accuracy", "test_loss"])


def _first_in_all(outcomes: Sequence[Outcome], columns: list[str]) -> str:
    frames = curves(outcomes, "round")
    return next(column for column in columns if all(column in frame for frame in frames))


def best(candidates: Sequence[list[Outcome]], column: str, last: int) -> list[Outcome]:
    def merit(group: list[Outcome]) -> tuple[float, float]:
        # Seeds that diverged must not flatter a candidate by dropping out of its mean.
        scores = direction(column) * finals(group, column, last)
        mean = np.nan_to_num(scores.mean(), nan=-np.inf) if len(scores) else -np.inf
        return len(scores) / len(group), float(mean)

    return max(candidates, key=merit)


def at_edges(candidates: Sequence[list[Outcome]], chosen: list[Outcome]) -> list[str]:
    """A sentence for each number that was tuned, and is best at an end of its grid."""
    tried, remarks = [settings(group[0].cell.config) for group in candidates], []
    for path, value in settings(chosen[0].cell.config).items() if curves(chosen, "round") else ():
        numbers = {own[path] for own in tried if type(own.get(path)) in (int, float)}
        if path in SEEDS or len(numbers) < 2 or type(value) not in (int, float) or not value:
            continue
        if value in (min(numbers), max(numbers)):
            end = "least" if value == min(numbers) else "largest"
            remarks.append(
                f"The best {path} for {chosen[0].cell.shown}, {value:g}, is the {end} that was "
                "tried. A better one may lie beyond it."
            )
    return remarks
