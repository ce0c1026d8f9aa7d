"""A network's arrivals in another order, in which those of one receiver can share a kernel.

Two arrivals that share no node give the same bits in either order.
"""

from collections.abc import Iterator
from typing import Any

from afl_sim.core import Spec
from afl_sim.drivers import tuning
from afl_sim.timing import Event

Placed = tuple[int, Event]  # with its place among all


def windows(events: Iterator[Placed]) -> Iterator[list[Placed]]:
    """Consecutive ones. The state within a window is never seen, so each round ends one."""
    window = []
    for placed in events:
        window.append(placed)
        if placed[1].committed or len(window) == tuning.MAX_ARRIVALS_REGROUPED:
            yield window
            window = []
    if window:
        yield window


def regrouped(spec: Spec, window: list[Placed]) -> list[Placed]:
    """An arrival waits for others at its receiver, until a commit or until its nodes are needed."""
    ordered, waiting, needed_by = list[Placed](), dict[Any, list[Placed]](), dict[Any, Any]()
    for place, event in window:
        link, group = spec.links[event.link], (event.link, event.receiver)
        for node in ((link.senders, event.client), (link.receivers, event.receiver)):
            if (other := needed_by.get(node)) != group:
                ordered += waiting.pop(other, ())
            needed_by[node] = group
        # Versions go when the window ends, since an arrival that waits may still need one.
        waiting.setdefault(group, []).append(
            (place, event._replace(dropped=()) if event.dropped else event)
        )
        if event.made is not None or link.senders == link.receivers:
            ordered += waiting.pop(group)
    return ordered + [placed for group in waiting.values() for placed in group]
