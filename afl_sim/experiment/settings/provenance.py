"""Whether a private run's `model.initial` has learnt from the clients' examples.

Epsilon counts version 0 as public. So the data of the source, and of the source's own source, is
read again and compared with this run's, and whatever cannot be told is asked.
"""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.data.dataset import Dataset, Notes
from afl_sim.experiment.settings import datasets, initial
from afl_sim.experiment.settings.config import Config, clone
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.privacy.settings import NotPrivateError

_ROWS_AT_ONCE = 1024
_MAX_SOURCES = 100  # since a folder may be its own


def check(config: Config, dataset: Dataset, is_vouched_for: bool) -> None:
    """`config` is resolved. No word of the user's outweighs a source that has most of the rows."""
    if config.privacy.clip is None or config.model.initial is None:
        return
    ours, subject = list(_fingerprints(dataset.train["x"])), "model.initial"
    for source, facts in _sources(str(config.model.initial)):
        theirs = _examples(config, facts)
        shared = sum(own in theirs for own in ours) if theirs else 0
        found = f"{source} has learnt {shared:,} of these {len(ours):,} examples"
        if 2 * shared > len(ours):
            advice = "Start from a model of other data"
            if facts.get("privacy", {}).get("clip"):
                advice = "To spend more, resume that run with a later stop"
            raise NotPrivateError(subject, f"{found}, which epsilon would leave out. {advice}")
        if (shared or theirs is None) and not is_vouched_for:
            doubt = f"{found}, or equal ones" if shared else f"the data of {source} is not at hand"
            advice = "If it had none of the clients' own, set privacy.public_initial"
            raise NotPrivateError(subject, f"{doubt}. {advice}")


def _sources(source: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    for _ in range(_MAX_SOURCES):
        if source is None:
            return
        facts = initial.read_facts(source) if os.path.exists(os.path.expanduser(source)) else {}
        yield source, facts
        source = facts.get("model", {}).get("initial")


def _examples(config: Config, facts: dict[str, Any]) -> set[int] | None:
    """Those of the source's data, read as this run reads its own. None if they cannot be."""
    if not (data := facts.get("data")):
        return None
    other = clone(config)
    other.num_clients = facts["num_clients"]
    other.data.seed = facts["seed"] if data["seed"] is None else data["seed"]
    for name, value in data.items():
        if name in ("name", "path", "directory") or name.startswith("synthetic_"):
            setattr(other.data, name, value)
    if config.data.reference and os.path.abspath(config.data.reference) == data["path"]:
        return set()  # it is public, and choose_scaling refuses one that is the clients' data
    try:
        dataset = datasets.load(other, Notes(), Reuse())
    except errors.InputError:
        return None
    return {*_fingerprints(dataset.train["x"]), *_fingerprints(dataset.test["x"])}


def _fingerprints(x: Any) -> Iterator[int]:
    for first in range(0, len(x), _ROWS_AT_ONCE):
        rows = np.asarray(x[np.arange(first, min(first + _ROWS_AT_ONCE, len(x)))], np.float32)
        yield from (hash(row.tobytes()) for row in rows)
