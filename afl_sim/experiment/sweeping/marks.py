"""What a reader must know of a row: that it has no result, ended early, or was scored otherwise."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from afl_sim.base.declarations import EXAMPLES, PROBLEM
from afl_sim.experiment.settings.config import Config, settings, tagged
from afl_sim.experiment.settings.datasets import DRAWN, pretrained_source
from afl_sim.experiment.storage.description import as_json, is_open
from afl_sim.experiment.sweeping.choosing import Outcome, identity


def notes(groups: Sequence[Sequence[Outcome]], metric: str, last: int) -> list[str]:
    """A text for each row of a comparison, which is empty if all is as a reader expects."""
    scorings, texts = _scored_otherwise(groups, metric), []
    for group, scored, twin in zip(groups, scorings, _twins(groups), strict=True):
        faults = collections.Counter(outcome.fault(metric, last) for outcome in group)
        marks = [f"{n} of {len(group)} {fault}" for fault, n in faults.items() if fault]
        marks += [*_short(group), *_unsound(group, metric), *_of_earlier_releases(group)]
        marks += [f"scored with {', '.join(scored)}"] if scored else []
        marks += [f"the same runs as {twin}"] if twin else []
        texts.append("; ".join(marks))
    return texts


def problem(config: Config) -> dict[str, Any]:
    """The settings that make the task harder or easier, whatever the method. It is resolved."""
    values = as_json(config)
    found = scoring(values, "validation_loss") | {path: values[path] for path in tagged(PROBLEM)}
    return found | {"privacy": config.privacy.clip is not None}


def scoring(values: Mapping[str, Any], column: str) -> dict[str, Any]:
    """Those of a config's `values` that decide the examples and the function behind a column."""
    found = {path: values[path] for path in tagged(EXAMPLES)}
    if values["data.path"] is None and values["data.name"] in DRAWN:
        found["num_clients"] = values["num_clients"]
    if "loss" in column.split("_"):
        found["model.loss"] = values["model.loss"] or "cross_entropy"
    return found


def _scored_otherwise(groups: Sequence[Sequence[Outcome]], metric: str) -> list[list[str]]:
    """For each row, its values of the scoring settings in which the rows differ."""
    rows = []
    for group in groups:
        row, finished = {}, [outcome for outcome in group if outcome.metrics is not None]
        if finished:
            config = finished[0].config  # its runs differ in their seeds alone
            row = scoring(settings(config), metric)
            row["model.pretrained"] = pretrained_source(config.model)  # for its tokenizer
            if "model.loss" in row:
                row["model.task"] = config.model.task
        rows.append(row)
    first = {path: value for row in reversed(rows) for path, value in row.items()}
    differing = {path for row in rows for path, value in row.items() if value != first[path]}
    return [[_setting(path, row[path]) for path in row if path in differing] for row in rows]


def _setting(path: str, value: Any) -> str:
    return f"its own {path}" if isinstance(value, dict) else f"{path}={value}"


def _twins(groups: Sequence[Sequence[Outcome]]) -> Iterator[str | None]:
    """An earlier row with the same bytes in all rows of metrics: what differs had no effect."""
    seen: dict[tuple[int, ...], str] = {}
    for group in groups:
        key = identity(group)
        yield seen.get(key) if key else None
        seen.setdefault(key, group[0].cell.shown)


def _short(group: Sequence[Outcome]) -> Iterator[str]:
    """All had the same budget, but a run may not have used it."""
    rounds, finished = collections.defaultdict(list), [o for o in group if o.metrics is not None]
    for outcome in finished:
        limit = outcome.reason.split()[0] if outcome.reason.startswith("stop.") else "its schedule"
        stop = outcome.config.stop
        has_budget = (stop.rounds, stop.time) != (None, None) or limit == "stop.accuracy"
        if has_budget and limit not in ("stop.rounds", "stop.time"):
            rounds[limit].append(int(outcome.final("round", 1)))
    for limit, ends in rounds.items():
        when = f"round {ends[0]}" if len(set(ends)) == 1 else f"rounds {min(ends)} to {max(ends)}"
        share = "" if len(ends) == len(group) else f"{len(ends)} of {len(group)} "
        yield f"{share}ended early at {when}, by {limit}"
    if idle := sum(not outcome.has_trained for outcome in finished):
        yield f"{idle} of {len(group)} made no round, and kept version 0"


def _unsound(group: Sequence[Outcome], metric: str) -> Iterator[str]:
    if skipping := sum(outcome.has_skipped for outcome in group):
        yield f"{skipping} of {len(group)} skipped updates that were not finite"
    # The accuracy of a model that overflows is still a number.
    losses = [o.final("test_loss", 1) for o in group if o.metrics is not None]
    if metric != "test_loss" and (count := sum(not math.isfinite(loss) for loss in losses)):
        yield f"{count} of {len(group)} ended with no finite test loss"


def _of_earlier_releases(group: Sequence[Outcome]) -> Iterator[str]:
    if any(outcome.config.test_shared_model for outcome in group):
        yield "scores the server's model"
    kept = dict.fromkeys(
        f"{path}={value}"
        for outcome in group
        for path, value in (outcome.run.earlier_defaults if outcome.run else {}).items()
        if is_open(outcome.cell.config, path)
    )
    if kept:
        yield f"keeps the earlier defaults {', '.join(kept)}"
