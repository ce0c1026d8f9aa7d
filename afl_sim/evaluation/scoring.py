"""The one function that scores examples, and the passes that an evaluation makes with it."""

import math
from collections.abc import Iterator
from typing import Any

import jax

from afl_sim.base import errors
from afl_sim.base.records import Tree, rows_like
from afl_sim.base.tracing import all_equations, traced
from afl_sim.clients import hooks
from afl_sim.clients.job import Kept, Training
from afl_sim.core import CLIENTS, SERVER, Node, Spec
from afl_sim.data.dataset import Batch
from afl_sim.evaluation.cadence import Cadence
from afl_sim.features.options import Options
from afl_sim.models.task import example_metrics, example_weights

Scores = dict[str, Any]  # each metric's values for some examples
WEIGHTS = ""  # their name among the scores
TEST, VALIDATION, CLIENT = "test", "validation", "client"  # the passes, and their columns' prefixes
_MAX_ARRAY_BYTES = 150e6  # a call holds a few such arrays, and each thread makes one
_MARKER = 1013  # a batch size that no other axis is likely to have


class Scorer:
    def __init__(self, training: Training, settings: Options) -> None:
        task, client, data = training.task, training.client, training.data
        self.training, self.data, self.settings = training, data, settings
        self.cadence = Cadence(settings.eval_every, settings.eval_interval)
        self.batch_size = min(settings.eval_batch_size, count(data.test))
        self.summaries = task.summaries or {}
        self.is_personal = bool(client.personal or client.keeps_stats)
        self.passes = [TEST, VALIDATION] if data.validation else [TEST]
        if settings.eval_per_client and self.is_personal and settings.test_shared_model:
            self.passes.append(CLIENT)

        def score(model: Tree, batch: Batch, kept: Kept | None, consts: Node) -> Scores:
            params, stats = training.one_model(model[0]), model[1]
            if kept and client.personal:
                params = hooks.call(
                    "personal", client.personal, model[0], kept.state, params=params
                )
            stats = kept.stats if kept and client.keeps_stats else stats
            with traced("The data's preprocess"):
                batch = data.preprocess(batch)
            weights = {WEIGHTS: example_weights(task, batch)} if task.weights else {}
            return example_metrics(task, params, stats, batch, consts["frozen"]) | weights

        self.score = jax.jit(score)

    def scores_personally(self, name: str) -> bool:
        return self.is_personal and not (name == TEST and self.settings.test_shared_model)

    def trace(self, spec: Spec, batch_size: int, personally: bool = False) -> Any:
        kept = spec.shapes[CLIENTS]["kept"] if personally else None
        batch = rows_like(self.data.test, batch_size)
        return self.score.trace(model_of(spec.shapes[SERVER]), batch, kept, spec.consts)

    def require_accuracy(self, spec: Spec, argument: str) -> None:
        if "accuracy" not in self.trace(spec, self.batch_size).out_info:
            raise errors.ArgumentError(argument, "needs a task with a metric named accuracy.")


def fitted(training: Training, settings: Options, spec: Spec) -> Scorer:
    """With batches that fit in memory, by shapes alone. Its traces find faults in users' code."""
    scorer = Scorer(training, settings)
    arrays = _arrays(scorer.trace(spec, scorer.batch_size).jaxpr)
    if any(values * each > _MAX_ARRAY_BYTES for values, each in arrays):
        marked = _arrays(scorer.trace(spec, _MARKER).jaxpr)
        largest = max([1, *(values * each for values, each in marked if values % _MARKER == 0)])
        if (fits := max(1, int(_MAX_ARRAY_BYTES * _MARKER / largest))) < scorer.batch_size:
            scorer = Scorer(training, settings.replace(eval_batch_size=fits))
    if scorer.is_personal:
        scorer.trace(spec, scorer.batch_size, personally=True)
    if settings.eval_per_class:
        scorer.require_accuracy(spec, "eval_per_class")
    return scorer


def _arrays(jaxpr: Any) -> Iterator[tuple[int, int]]:
    """Each computed array's number of values, and their size."""
    for equation in all_equations(jaxpr):
        for kind in (atom.aval for atom in equation.outvars if hasattr(atom.aval, "dtype")):
            yield math.prod(kind.shape), kind.dtype.itemsize


def model_of(server: Node) -> tuple[Tree, Tree]:
    return server["model"]["params"], server["model"]["stats"]


def count(examples: Batch) -> int:
    return len(next(iter(examples.values())))
