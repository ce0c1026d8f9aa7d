"""What a policy gets from its server: jobs, and requests to yield."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from immutables import Map

from afl_sim.base import errors


class PolicyError(errors.InputError):
    """A policy has asked for something that cannot be done."""


class FirstStartError(Exception):
    """Ends a playing that was only to find the names of a job's settings, which are its `args`."""


@dataclasses.dataclass(eq=False)
class Job:
    """One local training run, as a policy sees it.

    Attributes:
        client: who trains.
        steps: the number of local steps, which `interrupt` lowers.
        start_version: the version that it trains from.
        start_time: when it was started or, for a client that was offline then, when that returns.
        end_time: when it ended, or None while it runs.
        lost: whether its update was lost, or None while it runs.
        arrival: its index among all arrivals, once it is taken.
    """

    client: int
    steps: int | None
    start_time: float
    start_version: int
    end_time: float | None = None
    lost: bool | None = None
    arrival: int | None = None
    _planned_end: float = dataclasses.field(default=0.0, repr=False)


class Running(Sequence[Job]):
    """The jobs that ran when it was read, oldest first. Reading it and its length cost nothing."""

    def __init__(self, by_number: Map[int, Job]) -> None:
        self._by_number = by_number

    def __len__(self) -> int:
        return len(self._by_number)

    def __iter__(self) -> Iterator[Job]:
        return (self._by_number[number] for number in sorted(self._by_number))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class Request:
    """Stands for a result that the policy gets by yielding it. Any other use is a mistake."""

    def __init__(self, name: str, result: Callable[[], Any]) -> None:
        self.name, self.result = name, result

    def complain(self, *_: Any) -> NoReturn:
        raise PolicyError(f"The policy forgets a yield: write `yield server.{self.name}(...)`.")

    __getattr__ = __getitem__ = __iter__ = __bool__ = __len__ = __neg__ = __float__ = complain
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = complain
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = complain
