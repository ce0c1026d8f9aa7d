"""Digests of what the users' own code makes of a simulation, for a resume to compare."""

import contextlib
import dataclasses
import hashlib
import math
import struct
import time
from collections.abc import Collection
from typing import Any

import jax

from afl_sim.base.logs import EMPTY, Log
from afl_sim.experiment.storage import jaxprs
from afl_sim.simulation import Simulation, inspection
from afl_sim.timing import Schedule
from afl_sim.timing.schedule import events_from

# Each computation, and the groups of settings whose Python objects enter it.
SOURCES = {
    "initial model": ("model.",),
    "job": ("model.", "client.", "algorithm.transform", "algorithm.methods", "extend"),
    "server": ("algorithm.", "attack.", "topology.", "extend"),
    "evaluation": ("model.", "client.personal", "algorithm.methods"),
    "schedule": ("schedule.", "topology.graph", "extend"),
}
_FIRST_ARRIVALS, _FIRST_SECONDS = 1000, 0.5  # how much of a schedule is played ahead of the run

Computations = dict[str, Any]


@dataclasses.dataclass
class ArrivalDigest:
    """Who arrived from which version, exactly, and when, up to another machine's rounding."""

    schedule: Schedule
    count: int = 0
    _time_sum: float = 0.0
    _hash: Any = dataclasses.field(default_factory=hashlib.sha256)

    def extend(self, count: int, answers: Log = EMPTY) -> None:
        """Takes in the arrivals up to that count, or to the schedule's end."""
        traits, numbers = self.schedule.traits, list[int]()
        varies, is_star = traits.rounds_vary, traits.is_star
        for event in events_from(self.schedule.given(answers), self.count, count - self.count):
            numbers += event.client, event.job, event.start_version
            self.count, self._time_sum = self.count + 1, self._time_sum + event.time
            numbers += () if is_star else (event.receiver,)
            if varies:
                numbers += event.steps or 0, event.committed
                self._time_sum += event.commit_time or 0
                self._time_sum += sum(number for number in event.numbers if number != -1)
        self._hash.update(struct.pack(f"<{len(numbers)}q", *numbers))

    def as_json(self) -> dict[str, Any]:
        digest = self._hash.hexdigest()[:32]
        return {"arrivals": self.count, "digest": digest, "time_sum": self._time_sum}


def same(stored: Any, found: Any) -> bool:
    """For a digest of either kind."""
    if isinstance(stored, dict):
        close = math.isclose(stored["time_sum"], found["time_sum"], rel_tol=1e-12)
        return close and stored["digest"] == found["digest"]
    return bool(stored == found)


def sources(computation: str, objects: Collection[str]) -> list[str]:
    return [path for path in objects if path.startswith(SOURCES[computation])]


def digest_all(sim: Simulation, objects: Collection[str], stored: Computations) -> Computations:
    """Those that one of the settings `objects` enters, at the sizes that `stored` was taken at."""
    facts, found = inspection.Facts(sim), dict[str, Any]()
    if sources("initial model", objects):
        leaves = jax.tree.leaves_with_path(facts.model)
        named = [(jax.tree_util.keystr(path), jaxprs.digest_array(x)) for path, x in leaves]
        found["initial model"] = jaxprs.digest_of(named)
    size = stored.get("eval_batch_size", facts.eval_batch_size)
    for name in (name for name in ("job", "server", "evaluation") if sources(name, objects)):
        found[name] = jaxprs.digest_of(*map(jaxprs.digest, inspection.traced(sim, name, size)))
        found["eval_batch_size"] = size
    if sources("schedule", objects):
        found["schedule"] = _first_arrivals(sim.schedule, stored.get("schedule"))
    return found


def _first_arrivals(schedule: Schedule, stored: dict[str, Any] | None) -> dict[str, Any]:
    arrivals, end = ArrivalDigest(schedule), time.monotonic() + _FIRST_SECONDS
    with contextlib.suppress(Exception):  # the run may stop before a fault, or else reports it
        for count in range(stored["arrivals"] if stored else _FIRST_ARRIVALS):
            if not stored and time.monotonic() > end:
                break
            arrivals.extend(count + 1)
    return arrivals.as_json()
