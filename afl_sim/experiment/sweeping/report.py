"""A sweep's tables and picture."""

import dataclasses
import pathlib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from afl_sim.experiment import plots
from afl_sim.experiment.storage.results import Run

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a cell ended. `tuned` tells apart the candidates for one name."""

    name: str
    tuned: str
    folder: str
    status: str
    reason: str
    run: Run | None


def write(
    outcomes: Sequence[Outcome], directory: pathlib.Path, against: str, target: float | None
) -> "pd.DataFrame":
    """Writes the comparison of each name's best candidate, and returns a row for every cell."""
    import pandas as pd

    finished = [o.run for o in outcomes if o.run and o.status == "finished" and len(o.run.metrics)]
    accurate = all("test_accuracy" in run.metrics for run in finished)
    metric, sign = ("test_accuracy", 1) if accurate else ("test_loss", -1)

    def runs(group: list[Outcome]) -> list[Run]:
        return [outcome.run for outcome in group if outcome.run and outcome.run in finished]

    def finals(group: list[Outcome]) -> np.ndarray:
        return np.array([run.metrics[metric].iloc[-1] for run in runs(group)], float)

    def merit(group: list[Outcome]) -> tuple[float, float]:
        # Seeds that diverged must not flatter a candidate by dropping out of its mean.
        score = np.nan_to_num(sign * _mean(finals(group)), nan=-np.inf)
        return len(runs(group)) / len(group), float(score)

    candidates: dict[str, dict[str, list[Outcome]]] = {}
    for outcome in outcomes:
        candidates.setdefault(outcome.name, {}).setdefault(outcome.tuned, []).append(outcome)
    chosen = {name: max(groups.values(), key=merit) for name, groups in candidates.items()}
    if target is None and accurate and finished:
        # The highest whole percent that all of them reach.
        bests = [run.metrics[metric].max() for group in chosen.values() for run in runs(group)]
        target = np.floor(100 * min(bests) + 1e-9) / 100
    rows = []
    for name, group in chosen.items():
        row: dict[str, Any] = {"name": name, "tuned": group[0].tuned, "runs": len(group)}
        row |= {"finished": len(runs(group)), **_spread(metric, finals(group))}
        if target is not None and accurate:
            times = [
                run.metrics[against][run.metrics[metric] >= target].min() for run in runs(group)
            ]
            row |= {"target": target, "reached": int(np.isfinite(times).sum())}
            row |= _spread(f"{against}_to_target", np.array(times, float))
        rows.append(row)
    table = pd.DataFrame(rows)
    table = table if table["tuned"].any() else table.drop(columns="tuned")
    fields = ["name", "tuned", "folder", "status", "reason"]
    cells = pd.DataFrame(
        {**{field: getattr(o, field) for field in fields}, metric: _mean(finals([o]))}
        for o in outcomes
    )
    for name, frame in (("comparison.csv", table), ("cells.csv", cells)):
        frame.map(_as_text).to_csv(directory / name, index=False)
    (directory / "comparison.md").write_text(_markdown(table), encoding="utf-8")
    curves = {name: [run.metrics for run in runs(group)] for name, group in chosen.items()}
    figure = plots.comparison(curves, against, metric)
    figure.savefig(directory / "comparison.png", dpi=150)
    figure.savefig(directory / "comparison.pdf", metadata={"CreationDate": None})
    return cells


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan


def _spread(name: str, values: np.ndarray) -> dict[str, float]:
    deviation = float(values.std(ddof=1)) if len(values) > 1 else np.nan
    return {name: _mean(values), f"{name}_std": deviation}


def _as_text(value: Any) -> Any:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value


def _markdown(table: "pd.DataFrame") -> str:
    def cell(row: dict[str, Any], column: str) -> str:
        value, deviation = row[column], row.get(f"{column}_std", np.nan)
        if isinstance(value, str):
            return re.sub(r"[\\`*|<>\[\]&$~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(value.split()))
        if np.isnan(value):
            return "-"
        style = ".4f" if column.startswith("test_") else ".6g" if value >= 1e4 else ".4g"
        return f"{value:{style}}" + ("" if np.isnan(deviation) else f" ± {deviation:{style}}")

    columns = [column for column in table if not column.endswith("_std")]
    lines = [[column.replace("_", " ") for column in columns], ["---"] * len(columns)]
    lines += [[cell(row, column) for column in columns] for row in table.to_dict("records")]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
