"""What is said of a run when it stops."""

import logging
import math
from typing import Any

from afl_sim.core import Row
from afl_sim.models.summaries import NAMED
from afl_sim.simulation import State

_log = logging.getLogger(__name__)
_METRICS = ("accuracy", *NAMED, "loss")
_OF_THE_BEST = ("round", *(f"{split}_{k}" for split in ("test", "validation") for k in _METRICS))
_FAR_BELOW = 0.1  # in accuracy


def score(metric: str, row: Row) -> float:
    """On the validation examples, by that metric or else by the loss. Higher is better."""
    value = -row["validation_loss"]
    value = value if metric == "perplexity" else row.get(f"validation_{metric}", value)
    return -math.inf if math.isnan(value) else value


def accuracy(row: Row) -> float:
    return row.get("test_accuracy") or 0.0


def figure(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.1e}"


def results(
    state: State, last: Row, best: Row, peak: Row, code_changes: list[Any]
) -> dict[str, Any]:
    warnings = [
        f"The code of {' or '.join(change['settings'])} was changed after arrival "
        f"{change['arrivals']:,}, with checkpoint.allow_changed_code."
        for change in code_changes
    ]
    if accuracy(last) < accuracy(peak) - _FAR_BELOW:
        warnings.append(
            f"The last accuracy, {accuracy(last):.4f}, is far below that of round "
            f"{peak['round']}. Is a step too large?"
        )
    if state.skipped_updates or state.skipped_rounds:
        warnings.append(
            f"{state.skipped_updates:,} updates and {state.skipped_rounds:,} rounds were skipped "
            "for not being finite."
        )
    return {
        "round": 0,
        **last,
        **{f"best_{k}": best[k] for k in _OF_THE_BEST if k in best},
        "skipped_updates": state.skipped_updates,
        "skipped_rounds": state.skipped_rounds,
        "warnings": warnings,
    }


def log(summary: dict[str, Any], state: State) -> None:
    facts = [f"round {state.version:,}", f"time {state.time:.6g}"]
    for name in (*(f"test_{metric}" for metric in _METRICS), "epsilon"):
        if summary.get(name) is not None:
            facts.append(f"{name} {figure(summary[name])}")
    status, reason = summary["status"].capitalize(), summary["reason"].rstrip(".")
    seconds = summary["wall_seconds"]
    _log.info("%s at %s, after %.1f seconds: %s.", status, ", ".join(facts), seconds, reason)
    for warning in summary["warnings"]:
        _log.warning("%s", warning)
