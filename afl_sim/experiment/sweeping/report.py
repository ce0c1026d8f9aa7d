"""A sweep's tables and picture."""

import dataclasses
import logging
import math
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from afl_sim.base import errors
from afl_sim.experiment import plots
from afl_sim.experiment.sweeping import choosing, typesetting
from afl_sim.experiment.sweeping.cells import label_of
from afl_sim.experiment.sweeping.choosing import Outcome, curves, finals

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class View:
    """The arguments of `run_sweep` that say what the comparison shows."""

    against: str
    target: float | None
    metric: str | None
    last: int
    band: str

    def __post_init__(self) -> None:
        plots.AXIS.check(against=self.against)
        plots.BAND.check(band=self.band)
        errors.COUNT.check(last=self.last)
        is_share = "accuracy" in (self.metric or "")
        ((errors.FRACTION if is_share else errors.NON_NEGATIVE) | errors.NONE).check(
            target=self.target
        )
        if self.target is not None and not choosing.direction(self.metric or "accuracy"):
            problem = (
                f"needs an accuracy or a loss, as it is unclear when {self.metric} reaches it."
            )
            raise errors.ArgumentError("target", problem)


def write(outcomes: Sequence[Outcome], directory: pathlib.Path, view: View) -> "pd.DataFrame":
    """Writes the comparison of each name's best candidate, and returns a row for every cell."""
    import pandas as pd

    metric = view.metric or choosing.default_metric(outcomes)
    column = choosing.tuning_column(outcomes, metric)
    by_name: dict[str, dict[str, list[Outcome]]] = {}
    for outcome in outcomes:
        by_name.setdefault(outcome.cell.title, {}).setdefault(outcome.cell.tuned, []).append(
            outcome
        )
    candidates = [list(groups.values()) for groups in by_name.values()]
    chosen = [choosing.best(own, column, view.last) for own in candidates]
    edges = [
        line for pair in zip(candidates, chosen, strict=True) for line in choosing.at_edges(*pair)
    ]
    for line in edges:
        _log.warning("%s", line)
    target = _target(chosen, metric, view)
    tuned_on = column if max(map(len, candidates)) > 1 else None
    rows = [_row(group, metric, target, view, tuned_on) for group in chosen]
    cells = pd.DataFrame(
        {"name": o.cell.title, "tuned": o.cell.tuned, "folder": o.folder, "status": o.status}
        | {"reason": o.reason}
        | {name: _spread(finals([o], name, view.last))[0] for name in (metric, tuned_on or metric)}
        for o in outcomes
    )
    for name, frame in (("comparison.csv", pd.DataFrame(map(_flat, rows))), ("cells.csv", cells)):
        frame.map(typesetting.for_spreadsheet).to_csv(directory / name, index=False)
    labels = _labels(chosen)
    shown = [_for_readers(row, label, rows) for row, label in zip(rows, labels, strict=True)]
    shortest = min((len(rows) for group in chosen for rows in curves(group, metric)), default=1)
    caption = _caption(rows, metric, target, view, tuned_on, shortest)
    texts = {
        "md": typesetting.markdown(shown, [caption, *edges]),
        "tex": typesetting.latex(shown, caption),
    }
    for suffix, text in texts.items():
        (directory / f"comparison.{suffix}").write_text(text, encoding="utf-8")
    groups = {label: curves(group, metric) for label, group in zip(labels, chosen, strict=True)}
    figure = plots.comparison(groups, view.against, metric, band=view.band)
    figure.savefig(directory / "comparison.png", dpi=150)
    figure.savefig(directory / "comparison.pdf", metadata={"CreationDate": None})
    return cells


def _labels(chosen: list[list[Outcome]]) -> list[str]:
    short = [group[0].cell.shown for group in chosen]
    return short if len(set(short)) == len(short) else [group[0].cell.title for group in chosen]


def _target(chosen: list[list[Outcome]], metric: str, view: View) -> float | None:
    """By default, the highest whole percent of accuracy that all reach."""
    if choosing.direction(metric) <= 0:
        return view.target
    bests = [rows[metric].max() for group in chosen for rows in curves(group, metric)]
    if view.target is not None or not bests:
        return view.target
    return float(np.floor(100 * min(bests) + 1e-9) / 100)


def _row(
    group: list[Outcome], metric: str, target: float | None, view: View, tuned_on: str | None
) -> dict[str, Any]:
    row: dict[str, Any] = {"name": group[0].cell.title}
    row |= {"tuned": group[0].cell.tuned} if tuned_on or group[0].cell.tuned else {}
    row |= {"runs": len(group), "finished": len(curves(group, "round"))}
    row[metric] = _spread(finals(group, metric, view.last))
    if target is not None:
        sign = choosing.direction(metric)
        frames = [plots.with_axis(frame, view.against) for frame in curves(group, metric)]
        times = np.array([f[view.against][sign * f[metric] >= sign * target].min() for f in frames])
        row |= {"target": target, "reached": int(np.isfinite(times).sum())}
        row[f"{view.against}_to_target"] = _spread(times)
    return row | ({"tuned_on": tuned_on} if tuned_on else {})


def _spread(values: np.ndarray) -> tuple[float, float]:
    mean = float(values.mean()) if len(values) else math.nan
    return mean, float(values.std(ddof=1)) if len(values) > 1 else math.nan


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        flat |= {name: value[0], f"{name}_std": value[1]} if type(value) is tuple else {name: value}
    return flat


def _for_readers(row: dict[str, Any], label: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Without the columns that the caption gives, or that only say that all went well."""
    hidden = {"target", "tuned_on", "tuned"}
    if len({own[count] for own in rows for count in ("runs", "finished")}) == 1:
        hidden |= {"runs", "finished"}
    if all(own.get("reached") == own["finished"] for own in rows):
        hidden.add("reached")
    first = {"name": label}
    row = {plots.words(k) if k.startswith("client_") else k: value for k, value in row.items()}
    if any(own.get("tuned") for own in rows):
        first["tuned"] = label_of(row.get("tuned", ""), keep_names=True)
    return first | {name: value for name, value in row.items() if name not in {"name", *hidden}}


def _caption(
    rows: list[dict[str, Any]],
    metric: str,
    target: float | None,
    view: View,
    tuned_on: str | None,
    shortest: int,
) -> str:
    counts = {row["runs"] for row in rows}
    when = "at the end" if view.last == 1 else f"over the last {view.last} evaluations"
    when += f" (a run has only {shortest})" * (1 <= shortest < view.last)
    text = f"The {plots.words(metric)} {when}"
    if counts != {1}:
        text += (
            f", as the mean and deviation over {min(counts) if len(counts) == 1 else 'the'} seeds"
        )
    text += "." if target is None else f". The target is {target:g}."
    if tuned_on:
        text += f" Settings were tuned on {plots.words(tuned_on)}"
        on_test = not tuned_on.startswith(("validation_", "train_"))
        text += ", which is the test set, so the figures are optimistic." if on_test else "."
    return text
