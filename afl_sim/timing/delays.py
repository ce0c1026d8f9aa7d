"""A schedule without clocks, whose staleness has a given distribution."""

import collections
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from afl_sim.base import errors
from afl_sim.base.seeding import Stream
from afl_sim.timing.events import ARRIVE, COMMIT, START, Action
from afl_sim.timing.schedule import Schedule

DELAYS = errors.ROUNDS | errors.FUNCTION
Draw = Callable[[np.random.Generator], int]


def delayed(num_clients: int, buffer_size: int, delays: int | Draw, *, seed: int = 0) -> Schedule:
    """Each arrival's staleness is drawn directly, and a round takes one unit of time.

    No job starts before version 0, which cuts the first delays short. Each job goes to an idle
    client, drawn uniformly. A client has one job at a time, so delays up to D need (D + 1) B
    clients.

    Args:
        num_clients: N.
        buffer_size: B.
        delays: D, to draw uniformly from 0 to D, or a function `rng -> staleness`.
        seed: of the delays and the clients.

    Examples:
        >>> schedule = delayed(20, 1, lambda rng: 3)
        >>> [schedule.event(index).staleness for index in range(6)]
        [0, 1, 2, 3, 3, 3]
    """
    errors.CLIENTS.check(num_clients=num_clients)
    errors.BUFFER.check(buffer_size=buffer_size)
    DELAYS.check(delays=delays)

    def checked(delay: int) -> int:
        if not errors.ROUNDS.test(delay):
            raise errors.ArgumentError("delays", f"gave {delay!r:.40}, not a whole number from 0.")
        if (needed := (int(delay) + 1) * buffer_size) > num_clients:
            problem = f"reaches {delay}, which with B = {buffer_size} needs {needed:,} clients"
            raise errors.ArgumentError("delays", f"{problem}, not {num_clients:,}.")
        return int(delay)

    def draw(rng: np.random.Generator) -> int:
        return checked(delays(rng)) if callable(delays) else int(rng.integers(delays + 1))

    longest = num_clients // buffer_size - 1 if callable(delays) else checked(delays)

    def play(workload: object) -> Iterator[Action]:
        delay_rng, client_rng = Stream.LATENCY.rng(seed), Stream.SAMPLING.rng(seed)
        idle, clients = list(range(num_clients)), dict[tuple[int, int], int]()
        starting = collections.defaultdict(list)  # for each version, its jobs' rounds and places
        for version in itertools.count(-longest):
            for place in range(buffer_size):
                due = version + longest
                starting[max(0, due - draw(delay_rng))].append((due, place))
            if version < 0:
                continue
            for job in starting.pop(version, ()):
                drawn = client_rng.integers(len(idle))
                idle[drawn], idle[-1] = idle[-1], idle[drawn]
                clients[job] = idle.pop()
                yield START, float(version), clients[job], None
            for place in range(buffer_size):
                idle.append(clients.pop((version, place)))
                yield ARRIVE, version + (place + 1) / buffer_size, idle[-1], None
            yield COMMIT, version + 1.0, 0, None

    checked(0)
    return Schedule(play, num_clients, buffer_size, None, "it never ends")
