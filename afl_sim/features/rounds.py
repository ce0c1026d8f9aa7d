"""What every row says of its round: the arrivals, their staleness and the training loss."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base.records import Tree, known
from afl_sim.core import CLIENTS, SERVER, Counter, Job, Ledger, Node, Round, Row, Spec, State
from afl_sim.timing import Event

COLUMNS = "round arrivals time train_loss staleness_mean staleness_max live_versions".split()  # noqa: SIM905


class RoundStats(NamedTuple):
    """Of some arrivals of clients."""

    arrivals: int = 0
    staleness_sum: int = 0
    staleness_max: int = 0
    discarded: int = 0
    lost: int = 0

    def plus(self, events: Sequence[Event]) -> "RoundStats":
        count, total, most, discarded, lost = self
        for event in events:
            if event.link == CLIENTS:
                count, total, most = count + 1, total + event.staleness, max(most, event.staleness)
                discarded, lost = discarded + event.discarded, lost + event.lost
        return RoundStats(count, total, most, discarded, lost)


class LastRound(NamedTuple):
    arrivals: int = 0  # since the start, as are the jobs
    jobs_started: int = 0
    time: float = 0.0
    staleness_mean: float = 0.0
    staleness_max: int = 0
    live_versions: int = 1


class Rounds(NamedTuple):
    buffer_size: int
    so_far: RoundStats = RoundStats()
    open: RoundStats = RoundStats()
    last: LastRound = LastRound()

    def plus(self, events: Sequence[Event]) -> "Rounds":
        so_far = self.so_far.plus(events)
        if not (ends := [place for place, event in enumerate(events, 1) if event.committed]):
            return Rounds(self.buffer_size, so_far, self.open.plus(events), self.last)
        first, end = [0, *ends][-2:]
        ended = (RoundStats() if first else self.open).plus(events[first:end])
        rest, event = RoundStats().plus(events[end:]), events[end - 1]
        staleness = ended.staleness_sum / max(ended.arrivals, 1), ended.staleness_max
        when = so_far.arrivals - rest.arrivals, event.jobs_started, event.commit_time or 0.0
        last = LastRound(*when, *staleness, event.live_versions)
        return Rounds(self.buffer_size, so_far, rest, last)


def with_rounds(spec: Spec) -> Spec:
    """The server has the sum and the number of the open round's losses, and of the last one's."""
    rule = spec.links[CLIENTS].rule

    def add(server: Node, client: Node, message: Tree, job: Job) -> tuple[Node, Node]:
        changes, of_client = rule.add(server, client, message, job)
        return changes | {"loss": server["loss"] + jnp.array([message["loss"], 1])}, of_client

    def commit(server: Node, round: Round) -> Node:
        cleared = {"loss": jnp.zeros_like(server["loss"]), "last_loss": server["loss"]}
        return rule.commit(server, round) | cleared

    spec = spec.with_link(rule=rule.replace(add=add, commit=commit))
    spec = spec.with_entries(SERVER, lambda _: {"loss": jnp.zeros(2), "last_loss": jnp.zeros(2)})
    return spec.plus(counters={"rounds": Counter(Rounds(spec.schedule.buffer_size), Rounds.plus)})


def with_totals(spec: Spec) -> Spec:
    def columns(ledger: Ledger) -> Row:
        so_far = of(ledger).so_far
        return {
            "all_staleness_mean": so_far.staleness_sum / max(so_far.arrivals, 1),
            "all_staleness_max": so_far.staleness_max,
            "jobs_discarded": so_far.discarded - so_far.lost,
            "jobs_lost": so_far.lost,
        }

    return spec.plus(columns=[columns])


def taken(server: Node) -> jax.Array:
    """The number of updates in the open round."""
    return server["loss"][1].astype(int)


def of(ledger: Ledger) -> Rounds:
    return ledger.counts["rounds"]


def train_loss(state: State) -> Row:
    total, count = known(state.server["last_loss"])
    with np.errstate(invalid="ignore"):
        return {"train_loss": total / count}


def row(ledger: Ledger, metrics: Row) -> Row:
    """That of the last round, around its metrics."""
    last = of(ledger).last
    first = {"round": ledger.version, "arrivals": last.arrivals, "time": last.time}
    return first | metrics | {name: getattr(last, name) for name in COLUMNS[-3:]}
