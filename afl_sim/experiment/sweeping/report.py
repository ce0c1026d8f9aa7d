"""A sweep's tables and picture."""

import dataclasses
import logging
import math
import pathlib
import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from afl_sim.experiment import plots
from afl_sim.experiment.sweeping import choosing, marks, typesetting
from afl_sim.experiment.sweeping.cells import label_of, settings_in
from afl_sim.experiment.sweeping.choosing import Outcome, curves, finals
from afl_sim.experiment.sweeping.view import View, direction

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger(__name__)
_LEGEND_WIDTH = 36  # characters


def write(outcomes: Sequence[Outcome], directory: pathlib.Path, view: View) -> "pd.DataFrame":
    """Writes the comparison of each name's best candidate, and returns a row for every cell."""
    import pandas as pd

    frames = [outcome.metrics for outcome in outcomes if outcome.metrics is not None]
    metric = view.metric or choosing.default_metric(frames)
    view = dataclasses.replace(view, metric=metric)
    column, sign = view.tuning(frames)
    by_name: dict[str, dict[str, list[Outcome]]] = {}
    for outcome in outcomes:
        cell = outcome.cell
        by_name.setdefault(cell.title, {}).setdefault(cell.tuned, []).append(outcome)
    candidates = [list(groups.values()) for groups in by_name.values()]
    chosen = [choosing.best(own, column, sign, view) for own in candidates]
    edges = []
    for own, group in zip(candidates, chosen, strict=True):
        if curves(group, column, view.last):
            edges += choosing.at_edges(own, group)
    for line in edges:
        _log.warning("%s", line)
    target = _target(chosen, metric, view)
    tuned_on = column if max(map(len, candidates)) > 1 else None
    notes = marks.notes(chosen, metric, view.last)
    rows = [
        _row(group, metric, target, view, tuned_on) | {"notes": note}
        for group, note in zip(chosen, notes, strict=True)
    ]
    cells = pd.DataFrame(
        {"name": o.cell.title, "tuned": o.cell.tuned, "folder": o.folder, "status": o.status}
        | {"reason": o.reason}
        | {name: o.final(name, view.last) for name in (metric, tuned_on or metric)}
        | {"round": o.run.summary.get("round", 0) if o.run else 0}
        for o in outcomes
    )
    labels = _labels(chosen)
    shown = [_for_readers(row, label, rows) for row, label in zip(rows, labels, strict=True)]
    drawn = [curves(group, metric, view.last) for group in chosen]
    shortest = min((len(frame) for own in drawn for frame in own), default=view.last)
    caption = _caption(rows, metric, target, view, shortest)
    if all(outcome.cell.config.schedule.latency_per_step for outcome in outcomes):
        caption += " A job's time follows its local steps."
    if tuned_on:
        caption += _tuning_caption(outcomes, tuned_on)
    label = "tab:" + re.sub(r"[^A-Za-z0-9]+", "-", directory.absolute().name)
    texts = {
        "comparison.csv": typesetting.csv([_flat(row) for row in rows]),
        "cells.csv": typesetting.csv(cells.to_dict("records")),
        "comparison.md": typesetting.markdown(shown, [caption, *edges]),
        "comparison.tex": typesetting.latex(shown, caption, label, _best(shown, metric, view)),
    }
    of_clients = (
        f"Each client's {plots.words(metric)} at the end, over the same seeds. A dash means "
        "that some run has none, as when a client's test examples are of one class."
    )
    for name, table, words in (
        ("by_client", _by_client(chosen, labels, metric, view), of_clients),
        ("grid", _grid(rows, metric), caption),
    ):
        for stale in ("csv", "md", "tex"):
            (directory / f"{name}.{stale}").unlink(missing_ok=True)
        if table:
            texts[f"{name}.csv"] = typesetting.csv([_flat(row) for row in table])
            texts[f"{name}.md"] = typesetting.markdown(table, [words])
            texts[f"{name}.tex"] = typesetting.latex(table, words, f"{label}-{name[-6:]}")
    for name, text in texts.items():
        (directory / name).write_text(text, encoding="utf-8")
    legend = [
        f"{label}\n({textwrap.fill(note, _LEGEND_WIDTH)})" if note else label
        for label, note in zip(labels, notes, strict=True)
    ]
    groups = dict(zip(legend, drawn, strict=True))
    figure = plots.comparison(
        groups, view.against, metric, band=view.band, center=view.center, yscale=view.yscale
    )
    figure.savefig(directory / "comparison.png", dpi=150)
    figure.savefig(directory / "comparison.pdf", metadata={"CreationDate": None})
    return cells


def _best(shown: list[dict[str, Any]], metric: str, view: View) -> set[tuple[int, str]]:
    """The rows and the column of the best result, if there are several to compare."""
    column = _heading(metric)
    scores = {place: view.sign * row[column][0] for place, row in enumerate(shown)}
    top = max(filter(math.isfinite, scores.values()), default=None)
    is_contest = view.sign and len(shown) > 1
    return {(place, column) for place, score in scores.items() if is_contest and score == top}


def _grid(rows: list[dict[str, Any]], metric: str) -> list[dict[str, Any]]:
    """If two settings are varied, the results with the first as rows, the second as columns."""
    varied = [settings_in(row["name"]) for row in rows]
    if len({tuple(own) for own in varied}) > 1 or len(varied[0]) != 2:
        return []
    down, across = varied[0]
    headings = {own[across]: label_of(f"{across}={own[across]}") for own in varied}
    blank = dict.fromkeys(headings.values(), (math.nan,) * len(rows[0][metric]))
    table = {own[down]: {down: own[down]} | blank for own in varied}
    for own, row in zip(varied, rows, strict=True):
        table[own[down]][headings[own[across]]] = row[metric]
    return list(table.values())


def _by_client(
    chosen: list[list[Outcome]], labels: list[str], metric: str, view: View
) -> list[dict[str, Any]]:
    """A row for each client that the data names, with a column for each row of the comparison."""
    rows: dict[str, dict[str, Any]] = {}
    for group, label in zip(chosen, labels, strict=True):
        runs = [o.run for o in group if o.run and o.metrics is not None]
        if len(runs) < len(group) or not all((run.path / "clients.json").exists() for run in runs):
            continue
        frames, name = [run.by_client() for run in runs], metric.removeprefix("test_")
        for client in frames[0].index if name in frames[0] else ():
            values = np.array([frame[name].get(client, math.nan) for frame in frames])
            rows.setdefault(client, {})[label] = view.spread(values)
    blank = dict.fromkeys(labels, view.spread(np.zeros(0)))
    return [{"client": client} | blank | row for client, row in rows.items()]


def _labels(chosen: list[list[Outcome]]) -> list[str]:
    short = [group[0].cell.shown for group in chosen]
    return short if len(set(short)) == len(short) else [group[0].cell.title for group in chosen]


def _target(chosen: list[list[Outcome]], metric: str, view: View) -> float | None:
    """By default, the highest whole percent of accuracy that all sound rows reach by training."""
    if view.target is not None or min(direction(metric), view.sign) <= 0:
        return view.target
    whole = [group for group in chosen if curves(group, metric, view.last)]
    clean = [group for group in whole if not any(outcome.has_skipped for outcome in group)]
    frames = [frame for group in clean or whole for frame in curves(group, metric, view.last)]
    if not frames:
        return None
    target = float(np.floor(100 * min(frame[metric].max() for frame in frames) + 1e-9) / 100)
    return None if any((f[metric][f["round"] == 0] >= target).any() for f in frames) else target


def _row(
    group: list[Outcome], metric: str, target: float | None, view: View, tuned_on: str | None
) -> dict[str, Any]:
    row: dict[str, Any] = {"name": group[0].cell.title}
    row |= {"tuned": group[0].cell.tuned} if tuned_on or group[0].cell.tuned else {}
    row |= {"runs": len(group), "finished": sum(o.metrics is not None for o in group)}
    row[metric] = view.spread(finals(group, metric, view.last))
    if metric == "grad_norm_sq":  # which is also small for a network that has died
        row["full_loss"] = view.spread(finals(group, "full_loss", view.last))
    if target is not None:
        sign = view.sign
        frames = [plots.with_axis(f, view.against) for f in curves(group, metric, view.last)]
        times = np.array([f[view.against][sign * f[metric] >= sign * target].min() for f in frames])
        row |= {"target": target, "reached": int(np.isfinite(times).sum()) if frames else math.nan}
        row[f"{view.against}_to_target"] = view.spread(times)
    return row | ({"tuned_on": tuned_on} if tuned_on else {})


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        values = value if type(value) is tuple else (value,)
        endings = ("", "_q1", "_q3") if len(values) == 3 else ("", "_std")
        flat |= {name + ending: own for ending, own in zip(endings, values, strict=False)}
    return flat


def _heading(column: str) -> str:
    return plots.words(column) if column.startswith(("client_", "grad_", "full_")) else column


def _for_readers(row: dict[str, Any], label: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Without the columns that the caption gives, or that only say that all went well."""
    hidden = {"target", "tuned_on", "tuned"}
    if len({own[count] for own in rows for count in ("runs", "finished")}) == 1:
        hidden |= {"runs", "finished"}
    if not any(own.get("reached", math.nan) < own["runs"] for own in rows):
        hidden.add("reached")
    if not any(own["notes"] for own in rows):
        hidden.add("notes")
    first = {"name": label}
    row = {_heading(k): value for k, value in row.items()}
    if any(own.get("tuned") for own in rows):
        first["tuned"] = label_of(row.get("tuned", ""), keep_names=True)
    return first | {name: value for name, value in row.items() if name not in {"name", *hidden}}


def _caption(
    rows: list[dict[str, Any]], metric: str, target: float | None, view: View, shortest: int
) -> str:
    counts = {row["runs"] for row in rows}
    when = "at the end" if view.last == 1 else f"over the last {view.last} evaluations"
    if shortest < view.last:
        when += f" (a run has only {shortest})"
    text = f"The {plots.words(metric)} {when}"
    if counts != {1}:
        figures = "mean and deviation" if view.center == "mean" else "median and quartiles"
        text += f", as the {figures} over {min(counts) if len(counts) == 1 else 'the'} seeds"
    return text + ("." if target is None else f". The target is {target:g}.")


def _tuning_caption(outcomes: Sequence[Outcome], column: str) -> str:
    configs = [outcome.cell.config for outcome in outcomes]
    fractions = sorted({config.data.validation_fraction for config in configs})
    shares = " or ".join(f"{100 * fraction:g}%" for fraction in fractions)
    text = f" Settings were tuned on {plots.words(column)}"
    if column.startswith("validation_"):
        text += f", for which {shares} of the training examples were held out of every run."
    else:
        text += ", with the runs that are shown."
    if any(config.privacy.clip is not None for config in configs):
        text += " A run's epsilon does not cover that choice."
    return text
