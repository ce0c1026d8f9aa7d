"""What a reader must know of a row: that it has no result, ended early, or was scored otherwise."""

import collections
import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from afl_sim.experiment.settings.config import brought_by_algorithm, settings
from afl_sim.experiment.settings.datasets import DRAWN, pretrained_source
from afl_sim.experiment.storage.results import Run
from afl_sim.experiment.sweeping.choosing import Outcome

_OF_EXAMPLES = (
    "data.name data.path data.label_column data.text_column "
    "data.prompt_column data.split_column data.test_fraction data.image_size "
    "data.missing data.synthetic_alpha data.synthetic_beta data.synthetic_features "
    "data.group_column data.time_column data.window data.synthetic_examples model.ignore_label"
)


class _End(NamedTuple):
    """Where a finished run ended, and the setting that ended it."""

    limit: str
    round: int
    time: float
    trace: str | None  # the file of arrivals, if all of it was replayed


def notes(groups: Sequence[Sequence[Outcome]], metric: str, last: int) -> list[str]:
    """A text for each row of a comparison, which is empty if all is as a reader expects."""
    runs = [[o.run for o in group if o.run and o.metrics is not None] for group in groups]
    furthest = _furthest([_end(run) for own in runs for run in own])
    texts = []
    compared = zip(_scored_otherwise(runs, metric), _shorter_in_time(runs), strict=True)
    for group, own, (scored, shorter) in zip(groups, runs, compared, strict=True):
        faults = collections.Counter(outcome.fault(metric, last) for outcome in group)
        marks = [f"{n} of {len(group)} {fault}" for fault, n in faults.items() if fault]
        marks += _short(own, furthest, len(group))
        marks += filter(None, [shorter])
        marks += _unsound(group, metric)
        marks += _of_earlier_releases(own)
        if scored:
            marks.append(f"scored with {', '.join(scored)}")
        texts.append("; ".join(marks))
    return texts


def _shorter_in_time(runs: Sequence[Sequence[Run]]) -> list[str]:
    """Where names bring their own schedules, equally many rounds are not equally long runs."""
    configs = [own[0].config for own in runs if own]
    if len({repr(brought_by_algorithm(config)) for config in configs}) < 2:
        return [""] * len(runs)
    ends = [[end.time for end in map(_end, own) if end.limit == "stop.rounds"] for own in runs]
    times = [statistics.mean(own) if own else 0 for own in ends]
    note = "ran until time {:.3g}, and another until {:.3g}: compare by stop.time"
    return [note.format(own, max(times)) if 0 < own < 0.9 * max(times) else "" for own in times]


def scoring(values: Mapping[str, Any], column: str) -> dict[str, Any]:
    """Those of a config's `values` that decide the examples and the function behind a column."""
    found = {path: values[path] for path in _OF_EXAMPLES.split()}
    if values["data.path"] is None and values["data.name"] in DRAWN:
        found["num_clients"] = values["num_clients"]
    if "loss" in column.split("_"):
        found["model.loss"] = values["model.loss"] or "cross_entropy"
    return found


def _scored_otherwise(runs: Sequence[Sequence[Run]], metric: str) -> list[list[str]]:
    """For each row, its values of the scoring settings in which the rows differ."""
    rows = []
    for own in runs:
        row = {}
        if own:  # its runs differ in their seeds alone
            values = settings(own[0].config)
            row = scoring(values, metric)
            row["model.pretrained"] = pretrained_source(own[0].config.model)  # for its tokenizer
            if "model.loss" in row:
                row["model.task"] = values["model.task"]
        rows.append(row)
    first = {path: value for row in reversed(rows) for path, value in row.items()}
    differing = {path for row in rows for path, value in row.items() if value != first[path]}
    return [
        [_setting(path, value) for path, value in row.items() if path in differing] for row in rows
    ]


def _setting(path: str, value: Any) -> str:
    return f"its own {path}" if isinstance(value, dict) else f"{path}={value}"


def _end(run: Run) -> _End:
    reason, last = run.summary["reason"], run.metrics.iloc[-1]
    if not reason.startswith("stop."):
        return _End("its schedule", int(last["round"]), last["time"], run.config.schedule.arrivals)
    limit = reason.split()[0]
    time = run.config.stop.time if limit == "stop.time" else None
    return _End(limit, int(last["round"]), time or last["time"], None)


def _furthest(ends: Sequence[_End]) -> set[_End]:
    """The few ends that a short run falls behind, so that not all pairs need be compared."""
    kinds = collections.defaultdict(list)
    for end in ends:
        kinds[end.limit, end.trace].append(end)
    by_round = {max(own, key=lambda end: end.round) for own in kinds.values()}
    return by_round | {max(own, key=lambda end: end.time) for own in kinds.values()}


def _is_behind(end: _End, other: _End) -> bool:
    """Whether `other` ran on, measured as the limit that ended it measures."""
    if end.trace and end.trace == other.trace:
        return False
    if other.limit == "stop.time" or (end.limit == "stop.time" and other.limit != "stop.rounds"):
        return end.time < other.time
    return end.round < other.round


def _short(runs: Sequence[Run], furthest: Collection[_End], count: int) -> Iterator[str]:
    rounds = collections.defaultdict(list)
    for end in map(_end, runs):
        # With stop.accuracy the test set chose the end, also that of the longest run.
        if end.limit == "stop.accuracy" or any(_is_behind(end, other) for other in furthest):
            rounds[end.limit].append(end.round)
    for limit, own in rounds.items():
        when = f"round {own[0]}" if len(set(own)) == 1 else f"rounds {min(own)} to {max(own)}"
        share = "" if len(own) == count else f"{len(own)} of {count} "
        yield f"{share}ended early at {when}, by {limit}"


def _unsound(group: Sequence[Outcome], metric: str) -> Iterator[str]:
    if skipping := sum(outcome.has_skipped for outcome in group):
        yield f"{skipping} of {len(group)} skipped updates that were not finite"
    # The accuracy of a model that overflows is still a number.
    losses = [o.final("test_loss", 1) for o in group if o.metrics is not None]
    if metric != "test_loss" and (count := sum(not math.isfinite(loss) for loss in losses)):
        yield f"{count} of {len(group)} ended with no finite test loss"


def _of_earlier_releases(runs: Sequence[Run]) -> Iterator[str]:
    if any(run.config.test_shared_model for run in runs):
        yield "scores the server's model"
    kept = [item for run in runs for item in run.earlier_defaults.items()]
    if kept:
        named = dict.fromkeys(f"{path}={value}" for path, value in kept)
        yield f"keeps the earlier defaults {', '.join(named)}"
