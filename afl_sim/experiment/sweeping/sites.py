"""Each named client's result, and its difference from the first row of the comparison."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from afl_sim.experiment import plots
from afl_sim.experiment.settings.config import settings
from afl_sim.experiment.storage.folder import Folder
from afl_sim.experiment.sweeping import marks
from afl_sim.experiment.sweeping.choosing import Outcome
from afl_sim.experiment.sweeping.view import View, direction

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UPPER = 0.975  # the quantile for an interval of 95%


class Score(NamedTuple):
    """Of one client in one run."""

    value: float
    examples: int
    jackknife: np.ndarray | None  # the value without each part of those examples in turn


Scores = dict[str, dict[Any, Score]]  # of one row, by client and then by seeds


def scores(group: Sequence[Outcome], metric: str) -> Scores:
    """Empty unless every run has them, as survivors would flatter it."""
    found: Scores = collections.defaultdict(dict)
    for outcome in group:
        is_fair = outcome.metrics is not None and not outcome.ended_by_test_set
        stored = (
            Folder(outcome.run.path).read_json("clients.json") if outcome.run and is_fair else None
        )
        if not stored or (name := metric.removeprefix("test_")) not in stored["columns"]:
            return {}
        columns = (stored["columns"][own] for own in ("client", name, "examples"))
        for client, value, examples in zip(*columns, strict=False):
            parts = stored.get("jackknife", {}).get(client)
            jackknife = np.array(parts[name], float) if parts else None
            value = math.nan if value is None else value
            found[client][outcome.cell.seeds] = Score(value, examples, jackknife)
    return found


def table(rows: dict[str, Scores], view: View) -> list[dict[str, Any]]:
    """A row for each client, with a column for each row of the comparison."""
    found = []
    for client in dict.fromkeys(client for own in rows.values() for client in own):
        runs = {label: list(own.get(client, {}).values()) for label, own in rows.items()}
        values = {
            k: np.array([s.value for s in own if not math.isnan(s.value)])
            for k, own in runs.items()
        }
        counts = {
            k: f"{len(values[k])} of {len(own)} seeds"
            for k, own in runs.items()
            if len(values[k]) < len(own)
        }
        is_alike = len(counts) == len(rows) and len(set(counts.values())) == 1
        notes = {*counts.values()} if is_alike else [f"{k}: {text}" for k, text in counts.items()]
        examples = round(np.mean([score.examples for own in runs.values() for score in own]))
        spreads = {label: view.spread(own) for label, own in values.items()}
        found.append(
            {"client": client, **spreads, "test_rows": examples, "notes": "; ".join(notes)}
        )
    if not any(row["notes"] for row in found):
        return [{name: value for name, value in row.items() if name != "notes"} for row in found]
    return found


def differences(
    rows: dict[str, Scores], groups: Sequence[Sequence[Outcome]], metric: str
) -> Iterator[dict[str, Any]]:
    """Of each later row from the first, over the seeds in which both had the same test examples."""
    kinds = [marks.scoring(settings(group[0].config), metric) for group in groups]
    (first, baseline), *others = rows.items()
    for (label, own), kind in zip(others, kinds[1:], strict=True):
        for client in baseline if kind == kinds[0] else ():
            pairs = [
                (a, b)
                for seeds, a in own.get(client, {}).items()
                if (b := baseline[client].get(seeds)) and a.examples == b.examples
                if math.isfinite(a.value - b.value)
            ]
            if client in own:
                mean, margin = _interval(pairs, is_share=direction(metric) > 0)
                yield {
                    **{"client": client, "name": label, "minus": first, "difference": mean},
                    **{"low": mean - margin, "high": mean + margin, "seeds": len(pairs)},
                    "test_rows": round(np.mean([a.examples for a in own[client].values()])),
                }


def _interval(pairs: list[tuple[Score, Score]], is_share: bool) -> tuple[float, float]:
    """The mean difference and its margin, from the seeds and from the few test examples.

    Seeds share their test examples, wholly or in part, so more seeds do not shrink that part.
    """
    from scipy.stats import t

    if not pairs:
        return math.nan, math.nan
    values, squares = np.array([a.value - b.value for a, b in pairs]), []
    for a, b in pairs:
        if a.jackknife is not None and b.jackknife is not None and (n := len(a.jackknife)) > 1:
            squares.append(t.ppf(_UPPER, n - 1) ** 2 * (n - 1) * np.var(a.jackknife - b.jackknife))
    if not (squares := list(filter(math.isfinite, squares))):
        return float(values.mean()), math.nan
    square = np.mean(squares)
    if (count := len(values)) > 1:
        square += t.ppf(_UPPER, count - 1) ** 2 * values.var(ddof=1) / count
    # Models that agree on all of n examples may still differ on 3 in n: the rule of three.
    least = 3 / np.mean([a.examples for a, _ in pairs]) if is_share else 0
    return float(values.mean()), float(max(math.sqrt(square), least))


def picture(found: list[dict[str, Any]], labels: list[str], metric: str) -> "Figure":
    """Of the clients with the most test rows. Each row keeps its colour from the comparison."""
    sizes = {row["client"]: row["test_rows"] for row in found}
    largest = set(sorted(sizes, key=lambda client: -sizes[client])[: plots.FEW])
    clients = [client for client in sizes if client in largest]
    names = list(dict.fromkeys(row["name"] for row in found))
    height = 1.6 + len(clients) * (0.2 + 0.13 * len(names))
    figure, (axis,) = plots.new_figure(1, None, width=8, height=height)
    lines = []
    for place, name in enumerate(names):
        own = [row for row in found if row["name"] == name and row["client"] in largest]
        x, margins = (
            [row["difference"] for row in own],
            [row["high"] - row["difference"] for row in own],
        )
        y = [clients.index(row["client"]) + 0.7 * ((place + 0.5) / len(names) - 0.5) for row in own]
        index = labels.index(name)
        marker = plots.MARKERS[index % len(plots.MARKERS)]
        lines.append(
            axis.errorbar(x, y, xerr=margins, fmt=marker, color=f"C{index}", capsize=2, ms=5)
        )
    axis.axvline(0, color="black", linewidth=0.8)
    scored = {row["client"] for row in found if row["seeds"]}
    ticks = [f"{k}\n{sizes[k]:,} test rows" + ", no value" * (k not in scored) for k in clients]
    axis.set_yticks(range(len(clients)), ticks, parse_math=False, size=9)
    axis.set_ylim(len(clients) - 0.5, -0.5)
    text = f"{plots.words(metric)} minus that of {found[0]['minus']}, with a 95% interval"
    axis.set_xlabel(text, parse_math=False)
    axis.grid(axis="x", alpha=0.3)
    for entry in figure.legend(lines, names, frameon=False, loc="outside right upper").get_texts():
        entry.set_parse_math(False)  # names are users' text
    return figure
