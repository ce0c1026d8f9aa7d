"""A job at one of its moments: the loss that it minimises there, and all that a hook can see."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from afl_sim.base import errors, records
from afl_sim.base.records import Record, Tree
from afl_sim.base.seeding import Stream
from afl_sim.base.tracing import traced
from afl_sim.clients import examples, hooks
from afl_sim.clients.client import LocalStep
from afl_sim.core import Job, Worker
from afl_sim.data.dataset import Batch
from afl_sim.models import passes
from afl_sim.models.passes import Pass
from afl_sim.models.task import REAL, Task, example_losses, example_weights

if TYPE_CHECKING:
    from afl_sim.clients.job import Progress, Training


@dataclasses.dataclass(frozen=True)
class View(Record):
    """Within a step it has a `batch`, and the `key` of its dropout.

    Attributes:
        differentiate: the worker's `gradient`, or None within the loss.
    """

    training: "Training"
    job: Job
    progress: "Progress"
    differentiate: Any = Worker.gradient
    batch: Any = None
    key: Any = None

    def with_batch(self, examples: Batch, count: Any, augment_key: Any, key: Any) -> "View":
        """Only the first `count` examples count, or all for None."""
        data = self.training.data
        with traced("The data's augment or preprocess"):
            batch = data.preprocess(
                data.augment(examples, augment_key) if data.augment else examples
            )
        if count is not None:
            batch = {**batch, REAL: jnp.arange(self.training.batch_size) < count}
        return self.replace(batch=batch, key=key)

    def at(self, how: Callable[..., Any], params: Tree) -> Any:
        """`how(loss, params, batch, key)`, for a loss that gives its mean and what it finds."""
        training = self.training

        def with_task(task: Task) -> Any:
            loss = functools.partial(self._hooked, task)
            if not training.client.loss:
                given = training, task, self.progress.stats, self.job.consts["frozen"]
                loss = functools.partial(plain_loss, *given)
            return how(loss, params, self.batch, self.key)

        widths = training.widths
        return widths.choose(self.job, with_task) if widths else with_task(training.task)

    def of_step(self, params: Tree) -> tuple[tuple[jax.Array, Tree], Tree]:
        """The loss with what it finds, and its gradient."""
        return self.at(self.differentiate, params)

    def optimized(self, optimizer: Any, value: jax.Array, gradient: Tree) -> tuple[Tree, Tree]:
        """Its updates and its state. One with a line search also gets the loss."""
        value_fn = functools.partial(self.at, lambda loss, *given: loss(*given)[0])
        given = gradient, self.progress.optimizer, self.progress.params
        return optimizer.update(*given, value=value, grad=gradient, value_fn=value_fn)

    def local(self, stream: Stream, **more: Any) -> LocalStep:
        training, job, ids = self.training, self.job, self.job.ids
        return LocalStep(
            start=self._start,
            shared=job.start["shared"],
            memory=job.node.get("memory"),
            client=jnp.asarray(ids.sender, int),
            version=jnp.asarray(ids.version, int),
            step=jnp.asarray(self.progress.steps, jnp.int32),
            key=records.key(ids.seed, stream, ids.sender, ids.job),
            gradient=self._gradient,
            state=self.progress.state,
            size=jnp.asarray(ids.size, int),
            relative_size=training.relative_size(job),
            learning_rate=training.learning_rate(job),
            forward=self._forward,
            mean=self._mean,
            settings=hooks.Settings(training.settings(job)),
            models=job.start["params"] if training.models else None,
        ).replace(**more)

    @property
    def _start(self) -> Tree:
        return self.job.start["params"] if self.progress.start is None else self.progress.start

    def _hooked(self, task: Task, params: Tree, batch: Batch, key: Any) -> tuple[jax.Array, Tree]:
        """Rows and policies get the task's own loss, so that it compares between methods."""
        training, weights = self.training.replace(task=task, widths=None), self._weights(batch)
        given = self.progress.stats, self.job.consts["frozen"], _for_task(training, batch)
        seen, stats = passes.in_training(task, params, *given, weights, key)
        within = self.replace(training=training, differentiate=None, batch=batch, key=key)
        local = within.local(Stream.JOB, batch=seen, key=jax.random.fold_in(key, 2**22))
        losses = hooks.losses(training.client.loss, params, self.progress.state, local)
        mean = functools.partial(_average, weights=weights, counted=weights > 0)
        return mean(losses), (stats, mean(seen.loss))

    def _gradient(self, params: Tree, key: jax.Array | None = None) -> Tree:
        if not self.differentiate:
            raise errors.InputError("client.loss cannot use local.gradient, which is its own.")
        if key is None:
            self._require_batch("gradient")
            return self.of_step(params)[1]
        self.training.watch(False)
        draw, *keys = jax.random.split(key, 3)
        places = jax.random.randint(draw, (self.training.batch_size,), 0, self._size)
        return self.with_batch(self._rows(places), None, *keys).of_step(params)[1]

    def _forward(self, params: Tree) -> Pass:
        self._require_batch("forward")
        return self._evaluated(params, self.batch, self._weights(self.batch))

    def _mean(self, function: Callable[[Pass], Tree], params: Tree) -> Tree:
        training = self.training

        def with_task(task: Task) -> Tree:
            narrow = self.replace(training=training.replace(task=task, widths=None))
            return narrow._mean(function, params)

        if training.widths:
            return training.widths.choose(self.job, with_task)

        def pass_over(places: jax.Array, with_model: bool) -> Pass:
            batch = training.data.preprocess(self._rows(places))
            weights = self._weights(batch) * (places < self._size)
            if with_model:
                return self._evaluated(params, batch, weights)
            return Pass(training.task, batch, weights, None)

        sizes = self._size, training.largest or 1, training.batch_size
        found, with_model = examples.mean(function, pass_over, *sizes)
        training.watch(with_model)
        return found

    def _evaluated(self, params: Tree, batch: Batch, weights: jax.Array) -> Pass:
        """The start version goes with its own statistics, and any other with the job's so far."""
        training, frozen = self.training, self.job.consts["frozen"]
        stats = training.first_stats(self.job) if params is self._start else self.progress.stats
        batch = {name: array for name, array in batch.items() if name != REAL}
        return passes.in_evaluation(training.task, params, stats, frozen, batch, weights)

    @property
    def _size(self) -> jax.Array:
        return jnp.asarray(self.job.ids.size, int)

    def _rows(self, places: jax.Array) -> Batch:
        if "holdings" not in self.job.consts:
            raise examples.NotHeldError
        return self.job.consts["holdings"].rows(self.job.ids.sender, self._size, places)

    def _weights(self, batch: Batch) -> jax.Array:
        given = example_weights(self.training.task, _for_task(self.training, batch))
        real = jnp.ones(len(jax.tree.leaves(batch)[0])) * batch.get(REAL, 1)
        return real if given is None else real * given

    def _require_batch(self, name: str) -> None:
        if self.batch is None:
            raise errors.InputError(
                f"local.{name} needs a batch, so client.begin, finish and send cannot use it. "
                "client.rule and client.update_state can, and every hook can use local.mean."
            )


def plain_loss(
    training: "Training",
    task: Task,
    stats: Tree,
    frozen: Tree,
    params: Tree,
    batch: Batch,
    key: Any,
) -> tuple[jax.Array, Tree]:
    counted, batch = batch.get(REAL), _for_task(training, batch)
    weights = example_weights(task, batch)
    losses, stats = example_losses(task, params, stats, batch, key, frozen)
    return _average(losses, weights, counted), stats


def _for_task(training: "Training", batch: Batch) -> Batch:
    if training.client.epochs and training.task.has_stats:
        return batch
    return {name: array for name, array in batch.items() if name != REAL}


def _average(losses: jax.Array, weights: jax.Array | None, counted: Any) -> jax.Array:
    if weights is None and counted is None:
        return losses.mean()
    weights = jnp.ones_like(losses) if weights is None else weights
    total = weights.sum(where=counted)
    return (weights * losses).sum(where=counted) / jnp.where(total > 0, total, 1)
