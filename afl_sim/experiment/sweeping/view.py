"""What a comparison shows, and so what its cells are tuned on."""

import dataclasses
import math
from collections.abc import Container, Sequence

import numpy as np

from afl_sim.base import errors
from afl_sim.experiment import plots

_LOWER_IS_BETTER = {"loss", "mse", "mae", "rmse", "error", "perplexity"}
_HELD_OUT = ("test", "client", "validation")


@dataclasses.dataclass(frozen=True)
class View:
    """The arguments of `run_sweep` that say what the comparison shows."""

    against: str = "time"
    target: float | None = None
    metric: str | None = None
    last: int = 1
    band: str = "range"
    center: str = "mean"
    yscale: str | None = None
    minimize: bool | None = None

    def __post_init__(self) -> None:
        plots.AXIS.check(against=self.against)
        plots.BAND.check(band=self.band)
        plots.CENTER.check(center=self.center)
        plots.YSCALE.check(yscale=self.yscale)
        errors.COUNT.check(last=self.last)
        (errors.BOOLEAN | errors.NONE).check(minimize=self.minimize)
        if self.minimize is not None and self.metric is None:
            raise errors.ArgumentError("minimize", "needs metric, the column that it speaks of.")
        if self.target is None:
            return
        named = direction(self.metric) if self.metric else -1
        ranges = {1: errors.FRACTION, -1: errors.NON_NEGATIVE, 0: errors.number(-1e300, 1e300)}
        ranges[named].check(target=self.target)
        if self.metric and not self.sign:
            problem = f"needs minimize, as it is unclear when {self.metric} reaches it."
            raise errors.ArgumentError("target", problem)

    @property
    def sign(self) -> int:
        """1 if more of the metric is better, -1 if less is, and 0 if that is unknown."""
        return direction(self.metric or "") if self.minimize is None else 1 - 2 * self.minimize

    @property
    def tunes_on_metric(self) -> bool:
        """Other columns are of held-out examples, or have no known direction."""
        return bool(self.sign) and str(self.metric).partition("_")[0] not in _HELD_OUT

    def tuning(self, runs: Sequence[Container[str]]) -> tuple[str, int]:
        """The column that ranks candidates, and its sign. `runs` has each run's columns.

        It is never one of the test examples, but their validation examples' counterpart, or else
        the accuracy or loss of those.
        """
        if self.tunes_on_metric:
            return str(self.metric), self.sign
        kind, _, name = str(self.metric).partition("_")
        order = {"validation_accuracy": 1}
        if kind == "client" and (sign := direction(str(self.metric))):
            order = {f"validation_{name.rpartition('_')[0]}": sign} | order
        elif kind != "client" and self.sign:
            order = {f"validation_{name}": 0} | order | {f"validation_{name}": self.sign}
        shared = (pair for pair in order.items() if all(pair[0] in columns for columns in runs))
        return next(shared, ("validation_loss", -1))

    def spread(self, values: np.ndarray) -> tuple[float, ...]:
        """The mean and the deviation, or the median and the other quartiles."""
        values = values if len(values) else np.full(1, math.nan)
        if self.center == "mean":
            return float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else math.nan
        median, low, high = np.quantile(values, [0.5, 0.25, 0.75]).tolist()
        return (median, low, high) if len(values) > 1 else (median, math.nan, math.nan)


def direction(column: str) -> int:
    """1 if more is better, -1 if less is, and 0 if the name does not say."""
    words = set(column.split("_"))
    if "std" in words:
        return 0
    if words & _LOWER_IS_BETTER or column == "grad_norm_sq":
        return -1
    return int(bool(words & {"accuracy", "auc", "f1"}))
