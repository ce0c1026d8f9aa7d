"""From each example's scores to a row's columns: in NumPy on the host, and in JAX in a scan."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from afl_sim.core import Row
from afl_sim.evaluation.scoring import CLIENT, TEST, VALIDATION, WEIGHTS, Scorer, Scores
from afl_sim.models.summaries import Scored
from afl_sim.models.task import LOGITS


class Pass(NamedTuple):
    """Has a row for each example of a held-out set."""

    weights: Any
    values: Scores
    y: Any

    def only(self, rows: np.ndarray) -> "Pass":
        values = {name: x[rows] for name, x in self.values.items()}
        return Pass(self.weights[rows], values, None if self.y is None else self.y[rows])


def as_pass(scores: Scores, examples: Any, is_real: Any = 1) -> Pass:
    values = {name: x for name, x in scores.items() if name != WEIGHTS}
    ones = values["loss"].__array_namespace__().ones_like(values["loss"])
    return Pass(scores.get(WEIGHTS, ones) * is_real, values, examples.get("y"))


@np.errstate(invalid="ignore")
def columns(scorer: Scorer, passes: dict[str, Pass], owners: Any) -> Row:
    """`owners` has each test example's client, or -1."""
    row, test = Row(), passes[TEST]
    for name in (name for name in (TEST, VALIDATION) if name in passes):
        row |= {f"{name}_{metric}": x for metric, x in of_set(scorer, passes[name]).items()}
    if scorer.settings.eval_per_class:
        xp = test.weights.__array_namespace__()
        classes = 0 if xp is np else int(scorer.data.test["y"].max()) + 1
        shares, _ = by_group(xp.where(test.weights > 0, test.y, -1), classes, test)
        row["test_accuracy_per_class"] = shares["accuracy"]
    if scorer.settings.eval_per_client:
        means, totals = by_client(scorer, passes.get(CLIENT, test), owners)
        for metric, values in means.items():
            # A client with one class has no AUC.
            is_known = values == values if metric in scorer.summaries else True
            row |= _spread(f"{CLIENT}_{metric}", values, totals * is_known)
    return row


@np.errstate(invalid="ignore")
def of_set(scorer: Scorer, scores: Pass) -> Row:
    weights, values = scores.weights, scores.values
    means = {k: (weights * x).sum() / weights.sum() for k, x in values.items() if k != LOGITS}
    if not (scorer.summaries and weights.sum()):
        return means | dict.fromkeys(scorer.summaries, math.nan)
    rows = weights > 0
    scored = Scored(means["loss"], values.get(LOGITS, weights)[rows], scores.y[rows])
    return means | {name: summary(scored) for name, summary in scorer.summaries.items()}


def by_client(scorer: Scorer, scores: Pass, owners: Any) -> tuple[Scores, Any]:
    count = max(scorer.data.num_clients, int(scorer.data.test_clients.max()) + 1)
    means, totals = by_group(owners, count, scores)
    means |= {name: np.full(count, np.nan) for name in scorer.summaries}
    for client, rows in rows_by_client(owners).items() if scorer.summaries else ():
        found = of_set(scorer, scores.only(rows))
        for name in scorer.summaries if client >= 0 else ():
            means[name][client] = found[name]
    return means, totals


@np.errstate(invalid="ignore")
def by_group(groups: Any, count: int, scores: Pass) -> tuple[Scores, Any]:
    """The weighted means and total weights of at least `count` groups. A negative one is none."""
    xp = scores.weights.__array_namespace__()

    def sums(values: Any) -> Any:
        if xp is np:
            return np.bincount(np.maximum(groups, -1) + 1, values, count + 1)[1:]
        return jax.ops.segment_sum(values, groups, count)

    totals = sums(scores.weights)
    divisor = xp.where(totals > 0, totals, 1)
    means = {k: sums(scores.weights * x) / divisor for k, x in scores.values.items() if k != LOGITS}
    return {name: xp.where(totals > 0, x, np.nan) for name, x in means.items()}, totals


def rows_by_client(clients: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(clients, kind="stable")
    owners, firsts = np.unique(clients[order], return_index=True)
    return dict(zip(owners.tolist(), np.split(order, firsts[1:]), strict=True))


def _spread(name: str, values: Any, weights: Any) -> Row:
    xp, counted = values.__array_namespace__(), weights > 0
    values, count = xp.where(counted, values, 0), counted.sum()
    mean = values.sum() / count
    return {
        f"{name}_mean": mean,
        f"{name}_weighted": (weights * values).sum() / weights.sum(),
        f"{name}_std": xp.sqrt((counted * (values - mean) ** 2).sum() / count),
        f"{name}_min": xp.where(count > 0, values.min(where=counted, initial=np.inf), np.nan),
    }
