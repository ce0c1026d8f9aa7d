"""Metrics of a whole set, which are no mean over its examples. They equal scikit-learn's."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from afl_sim.base import errors


class Scored(NamedTuple):
    """A set's mean loss and, if a summary needs them, its examples' logits and labels."""

    loss: float
    logits: np.ndarray
    y: np.ndarray


Summary = Callable[[Scored], float]


def auc(scored: Scored) -> float:
    """Of class 1 of two. Otherwise the mean of each class against the rest, or of each label."""
    scores, truth, _ = _by_class(scored)
    areas = []
    for column, is_true in list(zip(scores.T, truth.T, strict=True))[_is_binary(scored) :]:
        others = np.sort(column[~is_true])
        if len(others) and is_true.any():
            ranks = sum(others.searchsorted(column[is_true], side) for side in ("left", "right"))
            areas.append(np.mean(ranks) / 2 / len(others))
    return _mean(areas, scored)


def f1(scored: Scored) -> float:
    """Of class 1 of two, and otherwise `macro_f1`."""
    return _mean(_f1_of_classes(scored)[_is_binary(scored) :], scored)


def macro_f1(scored: Scored) -> float:
    """The mean over the classes that occur or are predicted."""
    return _mean(_f1_of_classes(scored), scored)


def balanced_accuracy(scored: Scored) -> float:
    """The mean recall of the classes that occur."""
    _, truth, predicted = _by_class(scored)
    recalls = _shares(truth & predicted, truth.sum(axis=0))
    if scored.y.ndim > 1:  # each label has two classes
        recalls = np.append(recalls, _shares(~truth & ~predicted, (~truth).sum(axis=0)))
    return _mean(recalls, scored)


def perplexity(scored: Scored) -> float:
    return math.inf if scored.loss > 700 else math.exp(scored.loss)


NAMED: dict[str, Summary] = {
    summary.__name__: summary for summary in (auc, f1, macro_f1, balanced_accuracy, perplexity)
}


def listed(names: object) -> list[str]:
    """Of a list, or of a text with commas. Anything else has none."""
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    return list(names) if isinstance(names, list | tuple) else []


NAMES = errors.Accepts(
    f"a list of {', '.join(NAMED)}",
    lambda v: bool(listed(v)) and all(isinstance(k, str) and k in NAMED for k in listed(v)),
    tuple(NAMED),
)


def probabilities(logits: np.ndarray, several_labels: bool) -> np.ndarray:
    """A column for each class or label. A single output is the logit of class 1."""
    return np.exp(_log_probabilities(logits, several_labels))


def _log_probabilities(logits: np.ndarray, several_labels: bool) -> np.ndarray:
    logits = logits.reshape(len(logits), -1).astype(float)
    if several_labels:
        return -np.logaddexp(0, -logits)
    if logits.shape[1] == 1:
        logits = np.pad(logits, [(0, 0), (1, 0)])
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _is_binary(scored: Scored) -> bool:
    return scored.y.ndim == 1 and scored.logits[0].size <= 2


def _by_class(scored: Scored) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each example's score for each class, whether it has that class, and whether it gets it."""
    with np.errstate(invalid="ignore"):
        scores = _log_probabilities(scored.logits, scored.y.ndim > 1)
    if scored.y.ndim > 1:
        return scores, scored.y > 0.5, scored.logits.reshape(scores.shape) > 0
    classes, truth = np.arange(scores.shape[1]), np.rint(scored.y)[:, None]
    return scores, truth == classes, scores.argmax(axis=1)[:, None] == classes


def _f1_of_classes(scored: Scored) -> np.ndarray:
    _, truth, predicted = _by_class(scored)
    return 2 * _shares(truth & predicted, truth.sum(axis=0) + predicted.sum(axis=0))


def _shares(hits: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return hits.sum(axis=0) / np.where(totals, totals, np.nan)


def _mean(values: Sequence[float] | np.ndarray, scored: Scored) -> float:
    """Over the classes for which the figure exists."""
    defined = [value for value in values if not math.isnan(value)]
    return float(np.mean(defined)) if defined and not np.isnan(scored.logits).any() else math.nan
