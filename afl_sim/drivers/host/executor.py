"""What the look-ahead needs of a way to train jobs."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from afl_sim.core import Job, Result

Pending = Callable[[], Result]  # waits for a job


class Executor(Protocol):
    """Trains the clients' jobs, and makes other calls beside them.

    Attributes:
        look_ahead: how many arrivals ahead it is worth looking.
        read_lag: how many arrivals later a result's values are best read, as reading waits.
    """

    look_ahead: int
    read_lag: int

    def launch(self, ready: dict[int, Job], needed: list[int]) -> dict[int, Pending]:
        """Starts any of the `ready` jobs, by arrival index, but at least those `needed`."""

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        """Starts a call whose arrays the host will read."""


def finished(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


def pending(indices: Sequence[int], results: Future[list[Result]]) -> dict[int, Pending]:
    def wait(place: int) -> Result:
        return results.result()[place]

    return {index: functools.partial(wait, place) for place, index in enumerate(indices)}
