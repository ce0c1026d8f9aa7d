"""The moments at which all runs of a sweep are read.

A curve with more rows would touch a target sooner by its noise alone, and its last rows would cover
a shorter stretch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from afl_sim.evaluation import cadence
from afl_sim.experiment.storage.results import Run
from afl_sim.experiment.sweeping.cells import Cell

# Shares of `stop.time`. Each is 2% before the next, so early times are as exact as late ones.
_SHARES = np.append(0, 0.98 ** np.arange(700)[::-1])


class Moments(NamedTuple):
    every: int  # the rounds that every cell evaluates
    interval: float  # the `eval_interval` of all, or 0

    @classmethod
    def common_to(cls, cells: Sequence[Cell]) -> "Moments":
        every = math.lcm(*(cell.used.eval_every for cell in cells))
        return cls(every, cells[0].used.eval_interval or 0)

    def rows(self, run: Run) -> Any:
        """Of a finished run. At a time, that is the row of the model which the server then held."""
        import pandas as pd

        frame, limit = run.metrics, run.config.stop.time
        if not self.interval:
            is_common = [number % self.every == 0 for number in frame["round"].tolist()[:-1]]
            frame = frame[[*is_common, True]]
        had_all_time = not run.summary["reason"].startswith(("stop.rounds", "stop.accuracy"))
        end = limit if limit is not None and had_all_time else frame["time"].iloc[-1]
        if self.interval:
            times = np.array([*cadence.moments(self.interval, 0, end), end])
        elif limit is not None and had_all_time:
            times = np.unique(_SHARES * end)
        else:
            return frame
        if first := run.summary.get("version_0"):
            first = {name: math.nan if value is None else value for name, value in first.items()}
            frame = pd.concat([pd.DataFrame([first]), frame])
        places = frame["time"].searchsorted(times, side="right") - 1
        return frame.iloc[places[places >= 0]].assign(time=times[places >= 0])
