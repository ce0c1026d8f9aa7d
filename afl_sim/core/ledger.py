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
    counts = {
        name: counter.add(ledger.counts.get(name, counter.initial), events)
        for name, counter in spec.counters.items()
    }
    last = events[-1]
    return Ledger(
        arrivals=ledger.arrivals + len(events),
        version=last.round - 1 + last.committed,
        time=last.time,
        now=last.commit_time or last.time,
        answers=ledger.answers,
        losses=ledger.losses,
        counts=ledger.counts.update(counts),
    )
