"""Each named client's result, and its difference from the first row of the comparison.

A difference's interval adds two margins of Student's t in squares: one over the seeds, and one over
the client's test rows, by a jackknife of up to 20 parts. For an accuracy, AUC or F1 on n rows, the
margin is at least 3 / n. A score such as the AUC rests on the rarer of two classes, so that class's
rows also limit the degrees of freedom.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from afl_sim.experiment import canvas, plots
from afl_sim.experiment.settings.config import settings
from afl_sim.experiment.storage.folder import Folder
from afl_sim.experiment.sweeping import marks
from afl_sim.experiment.sweeping.choosing import Outcome
from afl_sim.experiment.sweeping.view import View, direction
from afl_sim.models import summaries

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UPPER = 0.975  # the quantile for an interval of 95%


class Score(NamedTuple):
    """Of one client in one run."""

    value: float
    examples: int
    jackknife: np.ndarray | None  # the value without each part of those examples in turn
    rarer: int | None  # the examples of the rarer class, if the value rests on those


Scores = dict[str, dict[Any, Score]]  # of one row, by client and then by seeds


def scores(group: Sequence[Outcome], metric: str) -> Scores:
    """Empty unless every run has them, as survivors would flatter it."""
    found: Scores = collections.defaultdict(dict)
    for outcome in group:
        if not outcome.run or outcome.metrics is None or outcome.ended_by_test_set:
            return {}
        stored = Folder(outcome.run.path).read_json("clients.json")
        if not stored or (name := metric.removeprefix("test_")) not in stored["columns"]:
            return {}
        columns = (stored["columns"][key] for key in ("client", name, "examples"))
        for client, value, examples in zip(*columns, strict=False):
            parts = stored.get("jackknife", {}).get(client)
            jackknife = np.array(parts[name], float) if parts else None
            value = math.nan if value is None else value
            rarer = stored.get("rarer", {}).get(client) if name in summaries.NAMED else None
            found[client][outcome.cell.seeds] = Score(value, examples, jackknife, rarer)
    return found


def table(rows: dict[str, Scores], view: View) -> list[dict[str, Any]]:
    """A row for each client, with a column for each row of the comparison."""
    found = []
    for client in dict.fromkeys(itertools.chain(*rows.values())):
        spreads, counts, sizes = {}, {}, []
        for label, by_client in rows.items():
            runs = by_client.get(client, {}).values()
            values = np.array([score.value for score in runs if not math.isnan(score.value)])
            spreads[label] = view.spread(values)
            sizes += [score.examples for score in runs]
            if len(values) < len(runs):
                counts[label] = f"{len(values)} of {len(runs)} seeds"
        is_alike = len(counts) == len(rows) and len(set(counts.values())) == 1
        notes = {*counts.values()} if is_alike else [f"{k}: {text}" for k, text in counts.items()]
        examples, note = round(np.mean(sizes)), "; ".join(notes)
        found.append({"client": client, **spreads, "test_rows": examples, "notes": note})
    if not any(row["notes"] for row in found):
        return [{name: value for name, value in row.items() if name != "notes"} for row in found]
    return found


def differences(
    rows: dict[str, Scores], groups: Sequence[Sequence[Outcome]], metric: str
) -> Iterator[dict[str, Any]]:
    """Of each later row from the first, over the seeds in which both had the same test examples."""
    kinds = [marks.scoring(settings(group[0].config), metric) for group in groups]
    (first, baseline), *others = rows.items()
    for (label, by_client), kind in zip(others, kinds[1:], strict=True):
        for client in baseline if kind == kinds[0] else ():
            pairs = [
                (a, b)
                for seeds, a in by_client.get(client, {}).items()
                if (b := baseline[client].get(seeds)) and a.examples == b.examples
                if math.isfinite(a.value - b.value)
            ]
            if client in by_client:
                mean, margin = _interval(pairs, is_share=direction(metric) > 0)
                yield {
                    **{"client": client, "name": label, "minus": first, "difference": mean},
                    **{"low": mean - margin, "high": mean + margin, "seeds": len(pairs)},
                    "test_rows": round(np.mean([a.examples for a in by_client[client].values()])),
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
            quantile = t.ppf(_UPPER, min(n, a.rarer or n) - 1)
            squares.append(quantile**2 * (n - 1) * np.var(a.jackknife - b.jackknife))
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
    largest = set(sorted(sizes, key=lambda client: -sizes[client])[: canvas.FEW])
    clients = [client for client in sizes if client in largest]
    names = list(dict.fromkeys(row["name"] for row in found))
    height = 1.6 + len(clients) * (0.2 + 0.13 * len(names))
    figure, (axis,) = canvas.new_figure(1, None, width=8, height=height)
    lines = []
    for place, name in enumerate(names):
        rows = [row for row in found if row["name"] == name and row["client"] in largest]
        x = [row["difference"] for row in rows]
        margins = [row["high"] - row["difference"] for row in rows]
        offset = 0.7 * ((place + 0.5) / len(names) - 0.5)
        y = [clients.index(row["client"]) + offset for row in rows]
        index = labels.index(name)
        marker, color = plots.MARKERS[index % len(plots.MARKERS)], f"C{index}"
        lines.append(axis.errorbar(x, y, xerr=margins, fmt=marker, color=color, capsize=2, ms=5))
    axis.axvline(0, color="black", linewidth=0.8)
    seeds = {k: max(row["seeds"] for row in found if row["client"] == k) for k in clients}
    most = max(seeds.values())
    fewer = {
        k: f", {n} of {most} seeds" * (n < most) if n else ", no value" for k, n in seeds.items()
    }
    ticks = [f"{k}\n{sizes[k]:,} test rows{fewer[k]}" for k in clients]
    axis.set_yticks(range(len(clients)), ticks, parse_math=False, size=9)
    axis.set_ylim(len(clients) - 0.5, -0.5)
    text = f"{canvas.words(metric)} minus that of {found[0]['minus']}, with a 95% interval"
    axis.set_xlabel(text, parse_math=False)
    axis.grid(axis="x", alpha=0.3)
    canvas.legend(figure, lines, names, loc="outside right upper")
    return figure
