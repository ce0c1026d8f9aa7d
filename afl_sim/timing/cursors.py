"""Events by index, from a schedule that can only be played from its start."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterator

from afl_sim.timing.events import Event

_RECENT_EVENTS = 4096  # that a cursor keeps; earlier ones are played again, so memory stays flat
_MAX_CURSORS = 32
_MAX_CLIENTS = 500_000  # over all cursors, since each has the whole population; at least two fit


class _Cursor:
    """One playing of the schedule."""

    def __init__(self, events: Iterator[Event]) -> None:
        self._events, self._played = events, 0
        self._recent: collections.deque[Event] = collections.deque(maxlen=_RECENT_EVENTS)

    def distance(self, index: int) -> float:
        """How many more events it takes to know that one."""
        forgotten = index < self._played - len(self._recent)
        return float("inf") if forgotten else max(0, index + 1 - self._played)

    def event(self, index: int) -> Event | None:
        for event in itertools.islice(self._events, max(0, index + 1 - self._played)):
            self._recent.append(event)
            self._played += 1
        return self._recent[index - self._played] if index < self._played else None


class Cursors:
    """Several playings, so that kept states far apart can be stepped in turn without replays."""

    def __init__(self, play: Callable[[], Iterator[Event]], num_clients: int) -> None:
        self._play, self._lock = play, threading.Lock()
        capacity = max(2, min(_MAX_CURSORS, _MAX_CLIENTS // num_clients))
        self._cursors: collections.deque[_Cursor] = collections.deque(maxlen=capacity)

    @property
    def have_played(self) -> bool:
        return bool(self._cursors)

    def event(self, index: int) -> Event | None:
        with self._lock:
            # It is out of the list while it plays: an interrupted one would pass for finished.
            cursor = self._take_nearest(index)
            event = cursor.event(index)
            self._cursors.append(cursor)  # which drops the one that was unused for longest
            return event

    def _take_nearest(self, index: int) -> _Cursor:
        cursors = self._cursors
        if cursors and cursors[-1].distance(index) <= 1:
            return cursors.pop()
        nearest = min(cursors, key=lambda cursor: cursor.distance(index), default=None)
        if nearest is None or nearest.distance(index) > index + 1:
            return _Cursor(self._play())
        cursors.remove(nearest)
        return nearest
