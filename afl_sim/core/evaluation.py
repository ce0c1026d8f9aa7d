"""Metrics over the whole test set, batch by batch."""

from typing import Any

import jax
import numpy as np

from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.base.tracing import traced
from afl_sim.core.asm import Snapshot
from afl_sim.core.state import Row
from afl_sim.data import Data
from afl_sim.data.dataset import Batch
from afl_sim.models.task import Task, example_metrics, example_weights

Scores = dict[str, Any]  # each metric's values for the examples of one batch
_WEIGHTS = ""  # their name among the scores


class Evaluator:
    """An evaluation is `score` on each of `batches`, and then `combine`."""

    def __init__(self, task: Task, data: Data, batch_size: int, per_class: bool) -> None:
        errors.COUNT.check(eval_batch_size=batch_size)
        self._test, self._per_class = data.test, per_class
        self._examples = len(next(iter(data.test.values())))
        self.batch_size = min(batch_size, self._examples)

        def score(params: Tree, stats: Tree, batch: Batch) -> Scores:
            with traced("The data's preprocess"):
                batch = data.preprocess(batch)
            weights = {_WEIGHTS: example_weights(task, batch)} if task.weights else {}
            return example_metrics(task, params, stats, batch) | weights

        self.score = jax.jit(score)

    def batches(self) -> list[Batch]:
        # The last batch reaches back, so that one shape serves all and no example is made up.
        size, last = self.batch_size, self._examples - self.batch_size
        return [self._rows(min(first, last), size) for first in range(0, self._examples, size)]

    def trace(self, snapshot: Snapshot, batch_size: int) -> Any:
        return self.score.trace(snapshot.params, snapshot.stats, self._rows(0, batch_size))

    def combine(self, scores: list[Scores]) -> Row:
        *whole, last = jax.device_get(scores)
        repeated = len(scores) * self.batch_size - self._examples
        names = sorted(last, key=lambda name: (name != "loss", name))
        values = {
            name: np.concatenate([*(s[name] for s in whole), last[name][repeated:]]).astype(float)
            for name in names
        }
        weights = values.pop(_WEIGHTS, np.ones(self._examples))
        with np.errstate(invalid="ignore"):
            row: Row = {
                f"test_{name}": float((weights * own).sum() / weights.sum())
                for name, own in values.items()
            }
            if self._per_class:
                labels, counted = self._test["y"], weights > 0
                right, total = (
                    np.bincount(labels[counted], own[counted])
                    for own in (weights * values["accuracy"], weights)
                )
                row["test_accuracy_per_class"] = (right / total).tolist()
        return row

    def _rows(self, first: int, count: int) -> Batch:
        return {key: array[first : first + count] for key, array in self._test.items()}
