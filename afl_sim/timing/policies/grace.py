"""Async mode that keeps workers of unequal speed close together."""

from collections.abc import Generator
from typing import Annotated, Any

import numpy as np

from afl_sim.base import errors
from afl_sim.base.declarations import checked
from afl_sim.timing.server import Server


@checked
def async_diloco(
    server: Server,
    *,
    grace: Annotated[float | None, errors.NON_NEGATIVE] = None,
    dynamic_steps: Annotated[bool, errors.BOOLEAN] = True,
) -> Generator[Any, Any, None]:
    """Slow clients take fewer steps, and arrivals close in time restart together (Liu et al. 2024).

    An arrival opens a window of `grace`, by default the fastest client's mean time for one step.
    Each arrival in it is applied at once, and at the last one all of them start from the newest
    model. With `dynamic_steps`, a client of speed v takes ceil(H v / v_max) of its H steps.
    """
    step_times = server.mean_latencies / server.steps
    shares = step_times.min() / step_times if dynamic_steps else 1
    steps = np.ceil(server.steps * shares * (1 - 1e-12)).astype(int).tolist()  # despite rounding
    window = step_times.min() if grace is None else grace
    waiting, closes = list(range(server.num_clients)), -1.0
    while True:
        if server.next_end > closes:
            for client in waiting:
                server.start(client, steps[client])
            waiting = []
        job = yield server.wait()
        if not waiting:
            closes = server.time + window
        server.take(job)
        if server.buffered == server.buffer_size:
            server.commit()
        waiting.append(job.client)
