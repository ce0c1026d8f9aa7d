"""An evaluation inside a trace. It gives the columns of `Evaluator.combine`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base.records import Tree
from afl_sim.clients.job import Training
from afl_sim.core import objective
from afl_sim.core.asm import Snapshot
from afl_sim.core.evaluation import CLIENT, TEST, VALIDATION, WEIGHTS, Evaluator, Scores
from afl_sim.data.dataset import Batch


class Owners(NamedTuple):
    """For each example of a held-out set."""

    client: Any  # or -1
    slot: Any  # of that client
    is_real: Any  # and no filler of stacked plans


def evaluate(
    evaluator: Evaluator,
    held_out: dict[str, tuple[Batch, Owners]],
    model: Snapshot,
    kept: Tree,
    frozen: Tree,
) -> Scores:
    def shared(examples: Batch, count: int) -> Scores:
        size = min(count, evaluator.batch_size)
        if size == count:
            return evaluator.score(model.params, model.stats, examples, None, frozen)
        rows = np.resize(np.arange(count), (-(-count // size), size))
        batches = {key: array[rows] for key, array in examples.items()}
        found = jax.lax.map(lambda own: shared(own, size), batches)
        return {name: values.ravel()[:count] for name, values in found.items()}

    def one(given: tuple[Batch, jax.Array]) -> Scores:
        batch = {key: array[None] for key, array in given[0].items()}
        own = jax.tree.map(lambda rows: rows[given[1]], kept)
        found = evaluator.score(model.params, model.stats, batch, own, frozen)
        return {name: values[0] for name, values in found.items()}

    passes = {}
    for name in evaluator.passes:
        examples, owners = held_out[VALIDATION if name == VALIDATION else TEST]
        values = dict(shared(examples, len(owners.client)))
        if evaluator.scores_personally(name):
            personal = jax.lax.map(one, (examples, owners.slot), batch_size=evaluator.batch_size)
            values = {k: jnp.where(owners.client < 0, v, personal[k]) for k, v in values.items()}
        passes[name] = values.pop(WEIGHTS, 1.0) * owners.is_real, values
    row = {
        f"{name}_{metric}": (weights * own).sum() / weights.sum()
        for name, (weights, values) in passes.items()
        for metric, own in values.items()
        if name != CLIENT
    }
    examples, owners = held_out[TEST]
    if evaluator.settings.per_class:
        (weights, values), count = passes[TEST], int(evaluator.data.test["y"].max()) + 1
        means, _ = _by_group(examples["y"], count, weights, values)
        row["test_accuracy_per_class"] = means["accuracy"]
    if evaluator.settings.per_client:
        count = int(max(evaluator.data.num_clients, evaluator.data.test_clients.max() + 1))
        means, totals = _by_group(owners.client, count, *passes.get(CLIENT, passes[TEST]))
        for metric, own in means.items():
            counted, name = totals > 0, f"{CLIENT}_{metric}"
            row[f"{name}_mean"] = own.mean(where=counted)
            row[f"{name}_weighted"] = (own * totals).sum(where=counted) / totals.sum()
            row[f"{name}_std"] = jnp.where(counted, own, 0).std(where=counted)
            row[f"{name}_min"] = own.min(where=counted, initial=jnp.inf)
    return row


def of_objective(
    training: Training, examples: Batch, count: Any, size: int, model: Snapshot, frozen: Tree
) -> Scores:
    """Of the first `count` examples, as stacked plans fill theirs up."""

    @jax.checkpoint
    def add(sums: objective.Sums, rows: jax.Array) -> tuple[objective.Sums, None]:
        batch = {key: array[rows % count] for key, array in examples.items()}
        return objective.add(training, sums, model, batch, rows < count, frozen), None

    batches = objective.batches(len(examples[min(examples)]), size)
    return objective.columns(jax.lax.scan(add, objective.zeros(model.params), batches)[0])


def _by_group(groups: Any, count: int, weights: Any, values: Scores) -> tuple[Scores, jax.Array]:
    totals = jax.ops.segment_sum(weights, groups, count)
    sums = {k: jax.ops.segment_sum(weights * own, groups, count) for k, own in values.items()}
    divisor = jnp.where(totals > 0, totals, 1)
    return {k: jnp.where(totals > 0, own / divisor, jnp.nan) for k, own in sums.items()}, totals
