"""Metrics over the test and validation examples, for all of them and for each client."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from afl_sim.base import errors
from afl_sim.base.records import Record, Tree, conform
from afl_sim.base.tracing import traced
from afl_sim.clients.job import Kept, Training, batch_like
from afl_sim.core import batch_sizes
from afl_sim.core.asm import Snapshot
from afl_sim.core.columns import Report
from afl_sim.core.counts import Row
from afl_sim.core.state import State
from afl_sim.core.step import Shapes
from afl_sim.data.dataset import Batch
from afl_sim.models.summaries import Scored
from afl_sim.models.task import LOGITS, example_metrics, example_weights

Scores = dict[str, Any]  # each metric's values for some examples
_PROBE = "probe"  # a pass over some clients' training examples
WEIGHTS = ""  # their name among the scores
TEST, VALIDATION, CLIENT = "test", "validation", "client"  # the passes, and their columns' prefixes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation(Record):
    """What is recorded, and when. `Simulation` explains each, mostly with `eval_` before it."""

    every: int
    interval: float | None
    train: bool
    batch_size: int
    per_class: bool
    per_client: bool
    totals: bool
    shared_model: bool
    report: Report | None

    def __post_init__(self) -> None:
        errors.EVERY.check(eval_every=self.every)
        (errors.POSITIVE | errors.NONE).check(eval_interval=self.interval)
        errors.BOOLEAN.check(eval_train=self.train)
        errors.COUNT.check(eval_batch_size=self.batch_size)
        errors.BOOLEAN.check(eval_per_client=self.per_client, eval_totals=self.totals)
        errors.BOOLEAN.check(test_shared_model=self.shared_model)
        (errors.FUNCTION | errors.NONE).check(report=self.report)

    def is_due(self, round_number: int) -> bool:
        return not self.interval and round_number % self.every == 0


class EvalBatch(NamedTuple):
    """One batch of a pass, and the state of the client whose personal model scores it."""

    name: str
    rows: np.ndarray
    kept: Kept | None
    is_fixed: bool = False  # it is the same consecutive rows in every evaluation


class Evaluator:
    """An evaluation is `score` on each of its `batches`, and then `combine`."""

    def __init__(self, training: Training, settings: Evaluation) -> None:
        task, client, data = training.task, training.client, training.data
        self.data, self.settings = data, settings
        self.batch_size = min(settings.batch_size, _count(data.test))
        self.summaries = task.summaries or {}
        self.is_personal = bool(client.personal or client.keeps_stats)
        self.passes = [TEST, VALIDATION] if data.validation else [TEST]
        if settings.per_client and self.is_personal and settings.shared_model:
            self.passes.append(CLIENT)

        def score(
            params: Tree, stats: Tree, batch: Batch, kept: Kept | None, frozen: Tree
        ) -> Scores:
            if kept and client.personal:
                with traced("client.personal"):
                    own = client.personal(params, kept.state)
                (params,) = conform("client.personal", (own,), params=params)
            stats = kept.stats if kept and client.keeps_stats else stats
            with traced("The data's preprocess"):
                batch = data.preprocess(batch)
            weights = {WEIGHTS: example_weights(task, batch)} if task.weights else {}
            return example_metrics(task, params, stats, batch, frozen) | weights

        self.score, self._frozen = jax.jit(score), task.frozen

    def scores_personally(self, name: str) -> bool:
        return self.is_personal and not (name == TEST and self.settings.shared_model)

    def batches(self, state: State, only_clients: bool = False) -> list[EvalBatch]:
        names = [CLIENT if self.is_personal else TEST] if only_clients else self.passes
        return [batch for name in names for batch in self._batches(name, state)]

    def examples(self, batch: EvalBatch) -> Batch:
        # A slice copies nothing.
        rows: Any = batch.rows
        rows = slice(rows[0], rows[-1] + 1) if batch.is_fixed else rows
        return {key: array[rows] for key, array in self._set(batch.name).items()}

    def trace(self, snapshot: Snapshot, batch_size: int, kept: Kept | None = None) -> Any:
        batch = batch_like(self.data.test, batch_size)
        return self.score.trace(snapshot.params, snapshot.stats, batch, kept, self._frozen)

    def require_accuracy(self, argument: str, shapes: Shapes) -> None:
        if "accuracy" not in self.trace(shapes.snapshot, self.batch_size).out_info:
            raise errors.ArgumentError(argument, "needs a task with a metric named accuracy.")

    def combine(self, batches: list[EvalBatch], scores: list[Scores]) -> Row:
        passes, row = self._by_example(batches, scores), dict[str, Any]()
        for name in (name for name in (TEST, VALIDATION) if name in passes):
            row |= {f"{name}_{k}": v for k, v in self._of_set(name, *passes[name]).items()}
        if self.settings.per_class:
            weights, values = passes[TEST]
            shares = _by_group(np.where(weights > 0, self.data.test["y"], -1), weights, values)[0]
            row["test_accuracy_per_class"] = shares["accuracy"].tolist()
        if self.settings.per_client:
            means, totals = self._by_client(*passes.get(CLIENT, passes[TEST]))
            for name, values in means.items():
                # A client with one class has no AUC.
                counts = (totals > 0) & ~(np.isnan(values) & (name in self.summaries))
                row |= _spread(name, values[counts], totals[counts])
        return row

    def combine_by_client(self, batches: list[EvalBatch], scores: list[Scores]) -> Scores:
        (found,), clients = self._by_example(batches, scores).values(), self.data.test_clients
        examples = np.bincount(clients[clients >= 0], minlength=self.data.num_clients)
        return self._by_client(*found)[0] | {"examples": examples}

    def jackknife(
        self, batches: list[EvalBatch], scores: list[Scores], clients: Iterable[int], parts: int
    ) -> list[list[Row]]:
        """Those clients' metrics without each of some parts of their test examples in turn."""
        (found,) = self._by_example(batches, scores).values()

        def without_each(rows: np.ndarray) -> list[Row]:
            owners = np.arange(len(rows)) % parts
            return [self._of_set(TEST, *found, rows[owners != part]) for part in np.unique(owners)]

        return [without_each(self._groups[TEST][client]) for client in clients]

    def _of_set(self, name: str, weights: np.ndarray, values: Scores, rows: Any = None) -> Row:
        """The metrics of a pass, or of some of its rows."""
        rows = np.arange(len(weights)) if rows is None else rows
        total = weights[rows].sum()
        means = {
            k: _ratio((weights[rows] * v[rows]).sum(), total)
            for k, v in values.items()
            if k != LOGITS
        }
        if not (self.summaries and total):
            return means | dict.fromkeys(self.summaries, math.nan)
        rows, y = rows[weights[rows] > 0], self._set(name)["y"]
        scored = Scored(means["loss"], values.get(LOGITS, weights)[rows], y[rows])
        return means | {key: summary(scored) for key, summary in self.summaries.items()}

    def _by_client(self, weights: np.ndarray, values: Scores) -> tuple[Scores, np.ndarray]:
        means, totals = _by_group(self.data.test_clients, weights, values, self.data.num_clients)
        means |= {name: np.full(len(totals), np.nan) for name in self.summaries}
        for client in np.flatnonzero(totals).tolist() if self.summaries else ():
            found = self._of_set(TEST, weights, values, self._groups[TEST][client])
            for name in self.summaries:
                means[name][client] = found[name]
        return means, totals

    def probe_batches(self, clients: list[int]) -> list[EvalBatch]:
        """Those clients' training examples in a row, with the last batch filled up."""
        rows, size = np.concatenate(list(map(self.data.examples, clients))), self.batch_size
        filled = np.resize(rows, (math.ceil(len(rows) / size), size))
        return [EvalBatch(_PROBE, own, None) for own in filled]

    def combine_probe(self, clients: list[int], scores: list[Scores], power: float) -> np.ndarray:
        places = np.repeat(np.arange(len(clients)), self.data.sizes[clients])
        scores = jax.device_get(scores)
        values = {k: np.concatenate([s[k] for s in scores])[: len(places)] for k in scores[0]}
        weights = values.get(WEIGHTS, np.ones(len(places)))
        return _by_group(places, weights, {"loss": values["loss"] ** power})[0]["loss"] ** (
            1 / power
        )

    def _set(self, name: str) -> Batch:
        if name == _PROBE:
            return self.data.train
        return (self.data.validation if name == VALIDATION else None) or self.data.test

    def _batches(self, name: str, state: State) -> Iterator[EvalBatch]:
        count = _count(self._set(name))
        size = min(self.settings.batch_size, count)
        if not self.scores_personally(name):
            for batch in _in_batches(name, np.arange(count), size, None):
                yield batch._replace(is_fixed=True)
            return
        # Clients that have not arrived share one model, and so can share batches too.
        groups, rest = self._groups[name], np.ones(count, bool)
        typical = 2 ** math.ceil(math.log2(count / len(groups)))
        for client in sorted(groups.keys() & state.clients.keys()):
            rest[groups[client]] = False
            yield from _in_batches(
                name, groups[client], min(size, typical), state.clients[client].kept
            )
        if (of_nobody := groups.get(-1)) is not None:
            rest[of_nobody] = False
            yield from _in_batches(name, of_nobody, size, None)
        yield from _in_batches(name, np.flatnonzero(rest), size, state.newcomer.kept)

    @functools.cached_property
    def _groups(self) -> dict[str, dict[int, np.ndarray]]:
        """Each client's rows in the passes that use personal models."""

        def rows(clients: np.ndarray) -> dict[int, np.ndarray]:
            order = np.argsort(clients, kind="stable")
            owners, firsts = np.unique(clients[order], return_index=True)
            return dict(zip(owners.tolist(), np.split(order, firsts[1:]), strict=True))

        owners: dict[str, Any] = dict.fromkeys((TEST, CLIENT), self.data.test_clients)
        owners[VALIDATION] = self.data.validation_clients
        return {name: rows(clients) for name, clients in owners.items() if clients is not None}

    def _by_example(
        self, batches: list[EvalBatch], scores: list[Scores]
    ) -> dict[str, tuple[np.ndarray, Scores]]:
        """Each pass's weights and values, with the loss first."""
        names, passes = sorted(scores[0], key=lambda name: (name != "loss", name)), {}
        for name in dict.fromkeys(batch.name for batch in batches):
            count = _count(self._set(name))
            passes[name] = {key: np.empty((count, *scores[0][key].shape[1:])) for key in names}
        for batch, own in zip(batches[::-1], jax.device_get(scores)[::-1], strict=True):
            for key, values in passes[batch.name].items():
                values[batch.rows[::-1]] = own[key][::-1]  # of repeats, the first counts
        return {
            name: (values.pop(WEIGHTS, np.ones(len(values["loss"]))), values)
            for name, values in passes.items()
        }


def fitted_evaluator(training: Training, settings: Evaluation, shapes: Shapes) -> Evaluator:
    """With batches that fit in memory. Its traces find the faults of users' functions."""
    evaluator = Evaluator(training, settings)
    trace = functools.partial(evaluator.trace, shapes.snapshot)
    first = trace(size := evaluator.batch_size)
    if (fits := batch_sizes.fitting(size, first.jaxpr, lambda n: trace(n).jaxpr)) < size:
        evaluator = Evaluator(training, settings.replace(batch_size=fits))
    if evaluator.is_personal:
        evaluator.trace(shapes.snapshot, evaluator.batch_size, shapes.client.kept)
    if settings.per_class:
        evaluator.require_accuracy("eval_per_class", shapes)
    return evaluator


def _count(examples: Batch) -> int:
    return len(next(iter(examples.values())))


def _in_batches(name: str, rows: np.ndarray, size: int, kept: Kept | None) -> Iterator[EvalBatch]:
    """The last batch reaches back, so that one shape serves all and no example is made up."""
    for first in range(0, len(rows), size):
        yield EvalBatch(
            name, np.resize(rows[max(0, min(first, len(rows) - size)) :][:size], size), kept
        )


def _ratio(total: float, weight: float) -> float:
    return float(total / weight) if weight else math.nan


def _by_group(
    groups: np.ndarray, weights: np.ndarray, values: Scores, count: int = 0
) -> tuple[Scores, np.ndarray]:
    """Each group's weighted means and total weight. A negative group is none."""
    counted = groups >= 0
    totals = np.bincount(groups[counted], weights[counted], count)
    with np.errstate(invalid="ignore"):
        sums = {
            k: np.bincount(groups[counted], (weights * v)[counted], count)
            for k, v in values.items()
            if k != LOGITS
        }
        return {name: own / totals for name, own in sums.items()}, totals


def _spread(name: str, values: np.ndarray, weights: np.ndarray) -> Row:
    values, weights = (values, weights) if len(values) else (np.full(1, np.nan), np.ones(1))
    with np.errstate(invalid="ignore"):
        figures = values.mean(), weights @ values / weights.sum(), values.std(), values.min()
    kinds = zip(("mean", "weighted", "std", "min"), figures, strict=True)
    return {f"{CLIENT}_{name}_{kind}": float(figure) for kind, figure in kinds}
