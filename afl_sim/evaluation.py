"""Metrics over the whole test set, in batches that can run side by side."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from afl_sim import errors
from afl_sim.asm import Snapshot
from afl_sim.data import Data
from afl_sim.data.dataset import Batch
from afl_sim.state import Row
from afl_sim.task import Task, example_metrics

Part = dict[str, Any]  # each metric's values for some examples


class Evaluator:
    """Evaluates on `device`, where the test set stays if it is `resident`."""

    def __init__(
        self, task: Task, data: Data, batch_size: int, per_class: bool, device: Any, resident: bool
    ) -> None:
        errors.COUNT.check(eval_batch_size=batch_size)
        self._device, self._resident = device, resident
        self._test, self._per_class = data.test, per_class
        self._examples = len(next(iter(data.test.values())))
        self._batch_size = min(batch_size, self._examples)

        def metrics(params: Any, stats: Any, batch: Batch) -> dict[str, jax.Array]:
            return example_metrics(task, params, stats, data.preprocess(batch))

        self._kernel = jax.jit(metrics)

    def names(self, snapshot: Snapshot) -> set[str]:
        """The task's metrics, found by tracing alone."""
        return set(self._kernel.eval_shape(snapshot.params, snapshot.stats, self._batch(0)))

    def parts(self, snapshot: Snapshot) -> list[Callable[[], Part]]:
        model = jax.device_put((snapshot.params, snapshot.stats), self._device)
        return [functools.partial(self._kernel, *model, batch) for batch in self._batches]

    def combine(self, parts: list[Part]) -> Row:
        *whole, last = jax.device_get(parts)
        repeated = len(parts) * self._batch_size - self._examples
        names = sorted(last, key=lambda name: (name != "loss", name))
        values = {
            name: np.concatenate([*(p[name] for p in whole), last[name][repeated:]]).astype(float)
            for name in names
        }
        with np.errstate(invalid="ignore"):
            row: Row = {f"test_{name}": float(values[name].mean()) for name in names}
            if self._per_class:
                labels = self._test["y"]
                shares = np.bincount(labels, values["accuracy"]) / np.bincount(labels)
                row["test_accuracy_per_class"] = shares.tolist()
        return row

    @functools.cached_property
    def _batches(self) -> list[Batch]:
        batches = [self._batch(first) for first in range(0, self._examples, self._batch_size)]
        return jax.device_put(batches, self._device) if self._resident else batches

    def _batch(self, first: int) -> Batch:
        # The last batch reaches back, so that one shape serves all and no example is made up.
        start = min(first, self._examples - self._batch_size)
        return {key: array[start : start + self._batch_size] for key, array in self._test.items()}
