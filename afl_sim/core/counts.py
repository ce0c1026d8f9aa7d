"""What a state knows of its arrivals. It follows from the schedule, and needs no training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from afl_sim.timing.events import Event, Totals

Row = dict[str, Any]  # one round's metrics
BEFORE_ANY_ROUND: Row = {
    "arrivals": 0,
    "time": 0.0,
    "staleness_mean": 0.0,
    "staleness_max": 0,
    "live_versions": 1,
}


class RoundStats(NamedTuple):
    arrivals: int = 0
    staleness_sum: int = 0
    staleness_max: int = 0

    def plus(self, events: Sequence[Event]) -> "RoundStats":
        staleness = [event.staleness for event in events]
        total, most = self.staleness_sum + sum(staleness), max([self.staleness_max, *staleness])
        return RoundStats(self.arrivals + len(events), total, most)


class Counts(NamedTuple):
    buffer_size: int
    open_round: RoundStats = RoundStats()
    last_round: Row | None = None  # the columns of its row that need no training
    totals: Totals = Totals()  # since the start

    def plus(self, events: Sequence[Event]) -> "Counts":
        """With further arrivals of the open round."""
        open_round, totals = self.open_round.plus(events), self.totals.plus(events)
        return Counts(self.buffer_size, open_round, self.last_round, totals)

    def committed(self, last: Event, arrivals: int, live_versions: int) -> "Counts":
        """At the end of the open round, with that many arrivals since the start."""
        row = {
            "arrivals": arrivals,
            "time": last.commit_time,
            "staleness_mean": self.open_round.staleness_sum / self.open_round.arrivals,
            "staleness_max": self.open_round.staleness_max,
            "live_versions": live_versions,
        }
        totals = self.totals._replace(jobs_started=last.jobs_started)
        return Counts(self.buffer_size, RoundStats(), row, totals)

    def after(self, events: Sequence[Event], arrivals: int, live_versions: int) -> "Counts":
        """Any number of rounds later. Only the last of them leaves its figures."""
        ends = [place for place, event in enumerate(events, 1) if event.committed]
        first, last = [0, 0, *ends][-2:]
        counts = self
        if first:
            counts = Counts(self.buffer_size, totals=self.totals.plus(events[:first]))
        if last:
            counts = counts.plus(events[first:last])
            counts = counts.committed(events[last - 1], arrivals + last, live_versions)
        return counts.plus(events[last:])
