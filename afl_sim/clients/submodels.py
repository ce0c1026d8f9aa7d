"""Which part of the model each client trains."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base.records import Record, Tree
from afl_sim.core import Job
from afl_sim.models.task import Task
from afl_sim.models.widths import Narrow


@dataclasses.dataclass(frozen=True, eq=False)
class Widths(Record):
    """A job holds all parameters, but computes with its own part alone.

    Attributes:
        models: from the widest to the narrowest.
        of_clients: each one's place among those.
        is_rolling: whether the parts move on by one unit with each version.
    """

    models: list[Narrow]
    of_clients: np.ndarray
    is_rolling: bool

    def choose(self, job: Job, function: Callable[[Task], Any]) -> Any:
        """What it gives for the task of the job's width."""
        return self._switch(job, lambda narrow, first: function(narrow.on_whole(first)))

    def mask(self, job: Job) -> Tree:
        return self._switch(job, lambda narrow, first: narrow.mask(job.start["params"], first))

    def _switch(self, job: Job, function: Callable[[Narrow, Any], Any]) -> Any:
        first = jnp.asarray(job.ids.version, int) if self.is_rolling else None
        branches = [functools.partial(function, narrow, first) for narrow in self.models]
        return jax.lax.switch(jnp.asarray(job.consts["widths"])[job.ids.sender], branches)


def dealt(count: int, num_clients: int, latencies: np.ndarray | None) -> np.ndarray:
    """Equal shares of the clients get each of that many widths, and the fastest the first."""
    order = np.arange(num_clients) if latencies is None else latencies.argsort(kind="stable")
    return np.int32(order.argsort() * count // num_clients)  # type: ignore[return-value]
