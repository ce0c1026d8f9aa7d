"""Whether a private run's `model.initial` has learnt from the clients' examples.

Epsilon counts version 0 as public. So the data of the source, and of the source's own source, is
read again and compared with this run's, and whatever cannot be told is asked.
"""

import contextlib
import hashlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from afl_sim.base import errors
from afl_sim.data.copies import are_mostly_among, fingerprints
from afl_sim.data.dataset import Dataset, Notes
from afl_sim.experiment.settings import datasets, initial
from afl_sim.experiment.settings.config import Config, clone
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.privacy.settings import NotPrivateError

_MAX_SOURCES = 100  # since a folder may be its own


def check(config: Config, dataset: Dataset, is_vouched_for: bool) -> None:
    """`config` is resolved. No word of the user's outweighs a source that has most of the rows."""
    if config.privacy.clip is None or config.model.initial is None:
        return
    ours, subject = fingerprints(dataset.train["x"]), "model.initial"
    for source, facts in _sources(str(config.model.initial)):
        theirs, is_whole = _examples(config, facts, dataset.train["x"].shape[1:])
        shared = sum(fingerprint in theirs for fingerprint in ours)
        found = f"{source} has learnt {shared:,} of these {len(ours):,} examples"
        if are_mostly_among(ours, theirs):
            advice = "Start from a model of other data"
            if facts.get("privacy", {}).get("clip"):
                advice = "To spend more, resume that run with a later stop"
            raise NotPrivateError(subject, f"{found}, which epsilon would leave out. {advice}")
        if (shared or not is_whole) and not is_vouched_for:
            doubt = f"{found}, or equal ones" if shared else f"the data of {source} is not at hand"
            advice = "If it had none of the clients' own, set privacy.public_initial"
            raise NotPrivateError(subject, f"{doubt}. {advice}")


def stamp(path: Any) -> str:
    """Of the names, sizes and times of a file or of a folder's files. It changes when they do."""
    root = pathlib.Path(path).expanduser()
    files = filter(pathlib.Path.is_file, sorted(root.rglob("*")) if root.is_dir() else [root])
    facts = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _sources(source: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    for _ in range(_MAX_SOURCES):
        if source is None:
            return
        facts = initial.read_facts(source) if os.path.exists(os.path.expanduser(source)) else {}
        yield source, facts
        source = facts.get("model", {}).get("initial")


def _examples(
    config: Config, facts: dict[str, Any], shape: tuple[int, ...]
) -> tuple[set[int], bool]:
    """Those of the source's data, and whether these are surely what it learnt.

    They are read as the source did, and as this run reads its own, which may encode them otherwise.
    """
    if not (data := facts.get("data")):
        return set(), False
    found, of_source = set[int](), ("name", "path", "directory", "synthetic_")
    for is_as_source in (True, False):
        other = clone(config)
        for name, value in data.items():
            if hasattr(other.data, name) and (is_as_source or name.startswith(of_source)):
                setattr(other.data, name, value)
        other.num_clients = facts["num_clients"]
        other.data.seed = facts["seed"] if data["seed"] is None else data["seed"]
        with contextlib.suppress(errors.InputError):
            dataset = datasets.load(other, Notes(), Reuse())
            if dataset.train["x"].shape[1:] == shape:
                found.update(fingerprints(dataset.train["x"]), fingerprints(dataset.test["x"]))
    is_unchanged = not data["path"] or facts.get("data_stamp") == stamp(data["path"])
    return found, bool(found) and is_unchanged
