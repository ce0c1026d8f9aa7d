"""A sweep's tables and picture."""

import dataclasses
import logging
import math
import pathlib
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from afl_sim.clients import Client
from afl_sim.experiment import plots
from afl_sim.experiment.settings import methods
from afl_sim.experiment.sweeping import captions, choosing, marks, sites, typesetting
from afl_sim.experiment.sweeping.cells import label_of, settings_in
from afl_sim.experiment.sweeping.choosing import Outcome, curves, finals
from afl_sim.experiment.sweeping.view import View, direction
from afl_sim.features.rounds import COLUMNS as ROUND_COLUMNS

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger(__name__)
_LEGEND_WIDTH = 36  # characters
FILES = [
    f"{name}.{suffix}"
    for name in ("comparison", "cells", "by_client", "grid", "differences", "bytes")
    for suffix in ("csv", "md", "tex", "png", "pdf")
]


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
        by_name.setdefault(cell.name, {}).setdefault(cell.tuned, []).append(outcome)
    candidates = [list(groups.values()) for groups in by_name.values()]
    chosen = [choosing.best(tried, column, sign, view) for tried in candidates]
    target, notes = _target(chosen, metric, view), marks.notes(chosen, metric, view.last)
    tuned_on = column if max(map(len, candidates)) > 1 else None
    counts_bytes = any("bytes_up" in frame for frame in frames)
    rows, edges = [], []
    for tried, group, note in zip(candidates, chosen, notes, strict=True):
        rows.append(_row(group, metric, target, view, tuned_on, counts_bytes) | {"notes": note})
        if choosing.is_ranked(tried, column, view.last):
            edges += choosing.at_edges(tried, group)
        elif len(tried) > 1:
            rows[-1]["tuned"] = ""
    for line in edges:
        _log.warning("%s", line)
    cells = pd.DataFrame(
        {"name": o.cell.title, "tuned": o.cell.tuned, "folder": o.folder, "status": o.status}
        | {"reason": o.reason}
        | {name: o.final(name, view.last) for name in (metric, tuned_on or metric)}
        | {"round": o.run.summary.get("round", 0) if o.run else 0}
        for o in outcomes
    )
    labels = _labels(chosen)
    shown = list(_for_readers(rows, labels))
    drawn = [curves(group, metric, view.last) for group in chosen]
    caption = captions.of_results(chosen, target, view) + captions.of_what_is_common(chosen, shown)
    caption += captions.of_tuning(outcomes, tuned_on) if tuned_on else ""
    label = "tab:" + re.sub(r"[^A-Za-z0-9]+", "-", directory.absolute().name)
    is_contest = len({repr(marks.problem(group[0].config)) for group in chosen}) == 1
    best = _best(shown, metric, view) if is_contest else set()
    texts = {
        "comparison.csv": typesetting.csv([_flat(row) for row in rows]),
        "cells.csv": typesetting.csv(cells.to_dict("records")),
        "comparison.md": typesetting.markdown(shown, [caption, *edges]),
        "comparison.tex": typesetting.latex(shown, caption, label, best),
    }
    of_sites = {k: sites.scores(group, metric) for k, group in zip(labels, chosen, strict=True)}
    of_clients = (
        f"Each client's {plots.words(metric)} at the end, over the same seeds. A seed has none "
        "where a client's test rows cannot give one, as with an AUC of one class."
    )
    for name, table, words in (
        ("by_client", sites.table(of_sites, view), of_clients),
        ("grid", _grid(rows, metric), caption),
    ):
        if table:
            texts[f"{name}.csv"] = typesetting.csv([_flat(row) for row in table])
            texts[f"{name}.md"] = typesetting.markdown(table, [words])
            texts[f"{name}.tex"] = typesetting.latex(table, words, f"{label}-{name[-6:]}")
    legend = [
        f"{label}\n({textwrap.fill(note, _LEGEND_WIDTH)})" if note else label
        for label, note in zip(labels, notes, strict=True)
    ]
    groups, figures = dict(zip(legend, drawn, strict=True)), {}
    if differences := list(sites.differences(of_sites, chosen, metric)):
        texts["differences.csv"] = typesetting.csv(differences)
        figures["differences"] = sites.picture(differences, labels, metric)
    axes = {"comparison": view.against}
    if view.against == "time" and frames and all("bytes_up" in frame for frame in frames):
        axes["bytes"] = "bytes"
    for name, against in axes.items():
        figures[name] = plots.comparison(
            groups, against, metric, band=view.band, center=view.center, yscale=view.yscale
        )
        if max(map(len, chosen)) > 1:
            figures[name].legends[0].set_title(f"{view.center} and {view.band} of the seeds")
    for stale in FILES:
        (directory / stale).unlink(missing_ok=True)
    for name, text in texts.items():
        (directory / name).write_text(text, encoding="utf-8")
    for name, figure in figures.items():
        figure.savefig(directory / f"{name}.png", dpi=150)
        figure.savefig(directory / f"{name}.pdf", metadata={"CreationDate": None})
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
    if len({tuple(values) for values in varied}) > 1 or len(varied[0]) != 2:
        return []
    down, across = varied[0]
    headings = {values[across]: label_of(f"{across}={values[across]}") for values in varied}
    blank = dict.fromkeys(headings.values(), (math.nan,) * len(rows[0][metric]))
    table = {values[down]: {down: values[down]} | blank for values in varied}
    for values, row in zip(varied, rows, strict=True):
        table[values[down]][headings[values[across]]] = row[metric]
    return list(table.values())


def _labels(chosen: list[list[Outcome]]) -> list[str]:
    short = [group[0].cell.shown for group in chosen]
    return short if len(set(short)) == len(short) else [group[0].cell.title for group in chosen]


def _target(chosen: list[list[Outcome]], metric: str, view: View) -> float | None:
    """By default, the highest whole percent below the final accuracy of every sound run."""
    if view.target is not None or min(direction(metric), view.sign) <= 0:
        return view.target
    stops = [o.config.stop.accuracy for group in chosen for o in group if o.ended_by_test_set]
    if stops and metric == "test_accuracy":
        return min(filter(None, stops))
    whole = [group for group in chosen if curves(group, metric, view.last)]
    clean = [group for group in whole if not any(outcome.has_skipped for outcome in group)]
    if not whole:
        return None
    lowest = min(finals(group, metric, view.last).min() for group in clean or whole)
    target = (math.ceil(100 * lowest - 1e-6) - 1) / 100
    frames = [frame for group in clean or whole for frame in curves(group, metric, view.last)]
    is_free = target <= 0 or any((f[metric][f["round"] == 0] >= target).any() for f in frames)
    return None if is_free else target


def _row(
    group: list[Outcome],
    metric: str,
    target: float | None,
    view: View,
    tuned_on: str | None,
    counts_bytes: bool,
) -> dict[str, Any]:
    cell, config = group[0].cell, group[0].config
    row: dict[str, Any] = {"name": cell.title}
    row |= {"tuned": cell.tuned} if tuned_on or cell.tuned else {}
    row["schedule"] = captions.schedule(config)
    row |= {"runs": len(group), "finished": sum(o.metrics is not None for o in group)}
    # A run that the test set has stopped has a time to that accuracy, and no final score.
    is_cut_short = metric not in ROUND_COLUMNS and any(o.ended_by_test_set for o in group)
    scored = [] if is_cut_short else group
    row[metric] = view.spread(finals(scored, metric, view.last))
    if metric == "grad_norm_sq":  # which is also small for a network that has died
        row["full_loss"] = view.spread(finals(scored, "full_loss", view.last))
    if target is not None:
        sign = view.sign
        frames = [plots.with_axis(f, view.against) for f in curves(group, metric, view.last)]
        times = np.array([f[view.against][sign * f[metric] >= sign * target].min() for f in frames])
        row |= {"target": target, "reached": int(np.isfinite(times).sum()) if frames else math.nan}
        row[f"{view.against}_to_target"] = view.spread(times)
    sends = not methods.find(config.algorithm.name, None)(Client()).baseline
    arrivals = finals(group, "arrivals", 1) * sends
    row["uploads"] = round(arrivals.mean()) if len(arrivals) else math.nan
    if counts_bytes:
        frames = [plots.with_axis(f, "bytes") for f in curves(group, "bytes_up", 1)]
        sent = np.mean([frame["bytes"].iloc[-1] for frame in frames] or math.nan)
        row["megabytes"] = float(f"{sent / 1e6:.3g}")
    return row | ({"tuned_on": tuned_on} if tuned_on else {})


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        values = value if type(value) is tuple else (value,)
        endings = ("", "_q1", "_q3") if len(values) == 3 else ("", "_std")
        flat |= {name + ending: figure for ending, figure in zip(endings, values, strict=False)}
    return flat


def _heading(column: str) -> str:
    return plots.words(column) if column.startswith(("client_", "grad_", "full_")) else column


def _for_readers(rows: list[dict[str, Any]], labels: list[str]) -> Iterator[dict[str, Any]]:
    """Without the columns that the caption gives, or that only say that all went well."""
    hidden = {"name", "target", "tuned_on", "tuned"}
    if len({row[count] for row in rows for count in ("runs", "finished")}) == 1:
        hidden |= {"runs", "finished"}
    if not any(row.get("reached", math.nan) < row["runs"] for row in rows):
        hidden.add("reached")
    for name in {"schedule", "uploads", "megabytes"} & set(rows[0]):
        if len({row[name] for row in rows if row[name] == row[name]}) < 2:
            hidden.add(name)
    if not any(row["notes"] for row in rows):
        hidden.add("notes")
    for row, label in zip(rows, labels, strict=True):
        first = {"name": label}
        if any(other.get("tuned") for other in rows):
            first["tuned"] = label_of(row.get("tuned", ""), keep_names=True)
        yield first | {_heading(name): value for name, value in row.items() if name not in hidden}
