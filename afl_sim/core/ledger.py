"""What is counted on the host. It follows from the events alone, so a scan knows it in advance."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from afl_sim.core.spec import Spec
from afl_sim.core.state import Ledger


class Counter(NamedTuple):
    """A fold over the events, whose value is found in `ledger.counts`.

    Attributes:
        initial: a number, or a tuple of them. Any other value is hashable, and has the methods
            `saved() -> {name: number or array}` and `restored(such a dict)` for checkpoints.
        add: `(value, some consecutive events) -> value`.
    """

    initial: Any
    add: Callable[[Any, Sequence[Any]], Any]


def counted(spec: Spec, ledger: Ledger, events: Sequence[Any]) -> Ledger:
    """After those further events."""
    if not events:
        return ledger
    counts, last = ledger.counts, events[-1]
    for name, counter in spec.counters.items():
        counts = counts.set(name, counter.add(counts.get(name, counter.initial), events))
    arrivals, version = ledger.arrivals + len(events), last.round - 1 + last.committed
    now = last.commit_time or last.time
    return Ledger(arrivals, version, last.time, now, ledger.answers, ledger.losses, counts)
