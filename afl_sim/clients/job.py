"""Local training: the one definition of a job, whichever way jobs are executed."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.base import errors, records
from afl_sim.base.records import Record, Tree
from afl_sim.base.seeding import Stream
from afl_sim.base.tracing import traced
from afl_sim.clients.client import Client, LocalStep, count_steps
from afl_sim.data.dataset import Batch
from afl_sim.data.federated import Data, draw_epochs, draw_steps
from afl_sim.models.task import REAL, Task, example_losses, example_weights
from afl_sim.timing import Event
from afl_sim.timing.workload import Workload

_RATE_ADVICE = "Write it as in jnp.where(version < 2, 0.1, 0.01), or use one of optax's schedules."


class JobIds(NamedTuple):
    """The numbers that tell one job from another."""

    seed: Any
    client: Any
    earlier_jobs: Any  # of that client
    version: Any  # that the job starts from
    size: Any  # the client's number of examples
    steps: Any  # that a policy chose, or 0


class Kept(NamedTuple):
    """What a client carries from one of its jobs to the next."""

    state: Tree
    stats: Tree
    optimizer: Tree = None  # its state, and whether a job has left that


class Job(NamedTuple):
    """All that a job depends on, apart from its examples."""

    start: Tree
    stats: Tree
    shared: Tree
    memory: Tree
    kept: Kept | None
    frozen: Tree  # filled in by a kernel; None stands for the task's own
    packed_ids: Any  # `JobIds` as one array of uint32, since each argument of a kernel costs time

    @property
    def ids(self) -> JobIds:
        packed = self.packed_ids
        return JobIds(*(packed.tolist() if isinstance(packed, np.ndarray) else packed))


class Progress(NamedTuple):
    params: Tree
    stats: Tree
    optimizer: Tree
    loss: jax.Array
    steps: jax.Array
    state: Tree


class Result(NamedTuple):
    delta: Tree
    stats: Tree
    loss: jax.Array
    steps: jax.Array
    learning_rate: jax.Array
    kept: Kept | None


@dataclasses.dataclass(frozen=True)
class Training(Record):
    """A job is `begin`, then `step` for each batch of its `plan`, then `finish`."""

    task: Task
    data: Data
    client: Client
    mean_size: Any = None  # in place of the data's
    tune: Callable[[Any], Any] = lambda function: function  # gives an equal, faster function

    def __post_init__(self) -> None:
        if (client := self.client).batch_size is None:
            # A step on all examples is an epoch of one batch, which the largest client fills.
            epochs, size = client.epochs or client.steps, int(self.data.sizes.max())
            object.__setattr__(self, "client", client.replace(epochs=epochs, batch_size=size))

    @property
    def batch_size(self) -> int:
        return self.client.batch_size or 0

    @property
    def has_short_batches(self) -> bool:
        """Whether some client's epoch ends in a batch that has to be filled up."""
        return bool(self.client.epochs and (self.data.sizes % self.batch_size).any())

    @property
    def work(self) -> tuple[int, int | None, int | None]:
        """The client's settings that decide a job's batches."""
        return self.client.steps, self.client.epochs, self.client.batch_size

    def plan_many(self, ids: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """`plan` for each row of packed ids, filled up with zeros to the longest or to `steps`."""
        own, size = JobIds(*ids.T), self.batch_size
        if self.client.epochs is None and not own.steps.any():
            words = Stream.BATCHES.rows_of_words(self.client.steps * size, ids[:, :3])
            indices = self.data.drawn(own.client, words).reshape(len(ids), -1, size)
            return indices, np.full(indices.shape[:2], size, np.int32)
        plans = [self.plan(Job._make([*[None] * 6, row])) for row in ids]
        steps = max(steps, *(len(counts) for _, counts in plans))
        indices = np.zeros((len(ids), steps, size), np.int32)
        counts = np.zeros((len(ids), steps), np.int32)
        for row, (drawn, counted) in enumerate(plans):
            indices[row, : len(counted)], counts[row, : len(counted)] = drawn, counted
        return indices, counts

    def plan(self, job: Job) -> tuple[np.ndarray, np.ndarray]:
        """Each step's example indices, and how many of them count."""
        ids = job.ids
        examples = self.data.examples(ids.client)

        def words(number: int) -> np.ndarray:
            return Stream.BATCHES.words(number, ids.seed, ids.client, ids.earlier_jobs)

        size = self.batch_size
        if self.client.epochs is None:
            return draw_steps(examples, words, ids.steps or self.client.steps, size)
        epochs = math.ceil(ids.steps / math.ceil(len(examples) / size)) or self.client.epochs
        indices, counts = draw_epochs(examples, words, epochs, size)
        return indices[: ids.steps or None], counts[: ids.steps or None]

    def initial_kept(self, params: Tree, stats: Tree) -> Kept | None:
        client = self.client
        if not (client.init_state or client.keeps_stats or client.keep_optimizer_state):
            return None
        with traced("client.init_state"):
            state = records.as_arrays(client.init_state(params)) if client.init_state else None
        optimizer = None
        if client.keep_optimizer_state:
            with traced("client.optimizer"):
                blank = client.optimizer(jnp.zeros(())).init(params)
            optimizer = records.as_arrays(blank), jnp.bool(False)
        return Kept(state, stats if client.keeps_stats else None, optimizer)

    def begin(self, job: Job) -> Progress:
        client, params, state = self.client, job.start, job.kept and job.kept.state
        if client.begin:
            with traced("client.begin"):
                own = client.begin(params, state, self._local(job, state, 0, Stream.BEGIN))
            (params,) = records.conform("client.begin", (own,), params=params)
        rate = self._learning_rate(job)
        with traced("client.optimizer"):
            optimizer = _with_own_keys(client.optimizer(rate).init(params), job.ids)
        if job.kept and client.keep_optimizer_state:
            optimizer = _continued(optimizer, *job.kept.optimizer)
        stats = job.kept.stats if job.kept and client.keeps_stats else job.stats
        return Progress(params, stats, optimizer, jnp.float32(0), jnp.int32(0), state)

    def step(self, job: Job, progress: Progress, batch: Batch, count: Any) -> Progress:
        """One local step. Only the first `count` examples of the batch count, or all for None."""
        client, params, ids = self.client, progress.params, job.ids
        key = records.key(ids.seed, Stream.JOB, ids.client, ids.earlier_jobs, progress.steps)
        augment_key, loss_key, rule_key = jax.random.split(key, 3)
        with traced("The data's augment or preprocess"):
            batch = self.data.augment(batch, augment_key) if self.data.augment else batch
            batch = self.data.preprocess(batch)
        if count is not None and client.epochs and self.task.has_stats:
            batch = {**batch, REAL: jnp.arange(self.batch_size) < count}
        weights = example_weights(self.task, batch)

        def loss(params: Tree) -> tuple[jax.Array, Tree]:
            losses, stats = example_losses(
                self.task, params, progress.stats, batch, loss_key, job.frozen
            )
            counted = None if count is None else jnp.arange(len(losses)) < count
            if weights is None:
                return losses.mean(where=counted), stats
            total = weights.sum(where=counted)
            return (weights * losses).sum(where=counted) / jnp.where(total > 0, total, 1), stats

        (value, stats), gradient = self.tune(jax.value_and_grad(loss, has_aux=True))(params)
        local = self._local(job, kept := progress.state, progress.steps, Stream.JOB)
        local = local.replace(key=rule_key, gradient=jax.grad(lambda params: loss(params)[0]))
        if client.rule:
            with traced("client.rule"):
                gradient = client.rule(gradient, params, local)
        if client.update_state:
            with traced("client.update_state"):
                own = client.update_state(
                    params, kept, local.replace(key=jax.random.fold_in(key, 3))
                )
            (kept,) = records.conform("client.update_state", (own,), state=kept)
        if isinstance(client.weight_decay, jax.Array) or client.weight_decay:
            gradient = optax.tree.add_scale(gradient, client.weight_decay, params)
        rate = self._learning_rate(job)
        with traced("client.optimizer"):
            optimizer = optax.with_extra_args_support(client.optimizer(rate))
            extra = {"value": value, "grad": gradient, "value_fn": lambda params: loss(params)[0]}
            updates, state = optimizer.update(gradient, progress.optimizer, params, **extra)
        params = optax.apply_updates(params, updates)
        state = records.cast_like(state, progress.optimizer)
        total = progress.loss + value.astype(jnp.float32)
        return Progress(params, stats, state, total, progress.steps + 1, kept)

    def finish(self, job: Job, progress: Progress) -> Result:
        client, params, state, steps = self.client, progress.params, progress.state, progress.steps
        delta = optax.tree.sub(params, job.start)
        if client.finish:
            local = self._local(job, state, steps, Stream.FINISH).replace(delta=delta)
            with traced("client.finish"):
                own = client.finish(params, state, local)
            delta, state = records.conform("client.finish", own, delta=delta, state=state)
        sent, held = (job.stats, progress.stats) if client.keeps_stats else (progress.stats, None)
        optimizer = (progress.optimizer, jnp.bool(True)) if client.keep_optimizer_state else None
        kept = job.kept and Kept(state, held, optimizer)
        loss = checked_loss(delta, (job.stats, job.kept), (sent, kept), progress.loss / steps)
        return Result(delta, sent, loss, steps, self._learning_rate(job), kept)

    def server_gradient(self, stats: Tree) -> Callable[[Tree], Tree] | None:
        """Of the mean loss on the server's examples, if it has any."""

        def loss(params: Tree) -> jax.Array:
            batch = self.data.preprocess(jax.tree.map(jnp.asarray, self.data.server))
            losses, _ = example_losses(self.task, params, stats, batch, jax.random.key(0))
            return jnp.average(losses, weights=example_weights(self.task, batch))

        return jax.grad(loss) if self.data.server else None

    def ids(self, seed: int, event: Event) -> tuple[int, ...]:
        """The `JobIds` of an arrival."""
        size = self.data.sizes.item(event.client)
        return seed, event.client, event.job, event.start_version, size, event.steps or 0

    @property
    def is_chained(self) -> bool:
        """Whether a job depends on its client's previous arrival, and not on a version alone."""
        own = self.client
        return any([own.reads_memory, own.init_state, own.keeps_stats, own.keep_optimizer_state])

    def workload(self, job_bytes: tuple[int, int], is_private: bool) -> Workload:
        sizes, steps = self.data.sizes.view(), count_steps(self.client, self.data.sizes)
        sizes.flags.writeable = steps.flags.writeable = False  # policies get them
        return Workload(sizes, steps, self.batch_size, *job_bytes, is_private)

    def batch_shapes(self, size: int | None = None) -> Batch:
        """Stands for a batch, by default a local step's, where a function is only traced."""
        return batch_like(self.data.train, size or self.batch_size)

    def _local(self, job: Job, state: Tree, step: Any, stream: Stream) -> LocalStep:
        ids = job.ids
        key = records.key(ids.seed, stream, ids.client, ids.earlier_jobs)
        return LocalStep(
            job.start,
            job.shared,
            job.memory,
            jnp.asarray(ids.client, int),
            jnp.asarray(ids.version, int),
            jnp.asarray(step, jnp.int32),
            key,
            _no_gradient,
            state,
            jnp.asarray(ids.size, int),
            self._relative_size(job),
            self._learning_rate(job),
        )

    def _learning_rate(self, job: Job) -> jax.Array:
        version, given = jnp.asarray(job.ids.version, int), self.client.learning_rate
        with traced("client.learning_rate", _RATE_ADVICE):
            rate = jnp.asarray(given(version) if callable(given) else given, float)
        return rate * self._relative_size(job) if self.client.scale_by_size else rate

    def _relative_size(self, job: Job) -> jax.Array:
        mean = len(self.data.clients) / self.data.num_clients
        return jnp.asarray(job.ids.size, int) / (mean if self.mean_size is None else self.mean_size)


def batch_like(examples: Batch, size: int) -> Batch:
    """The shapes of a batch of that many such examples."""
    return {
        key: jax.ShapeDtypeStruct((size, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
        for key, x in examples.items()
    }


def _no_gradient(params: Tree) -> Tree:
    raise errors.InputError(
        "local.gradient needs a batch, so client.begin and client.finish cannot use it. "
        "client.rule and client.update_state can."
    )


def _with_own_keys(optimizer: Tree, ids: JobIds) -> Tree:
    """An optimizer that draws noise starts from its one key, and so would repeat it in each job."""

    def leaf(path: Any, value: Any) -> Any:
        named = jax.tree_util.keystr(path).endswith("key") and jnp.shape(value) == (2,)
        kind = jax.typeof(value)
        if (named and kind.dtype == jnp.uint32) or (records.is_key(kind) and not kind.shape):
            for number in (ids.seed, ids.client, ids.earlier_jobs):
                value = jax.random.fold_in(value, number)
        return value

    return jax.tree.map_with_path(leaf, optimizer)


def _continued(fresh: Tree, kept: Tree, is_left: jax.Array) -> Tree:
    """optax's `inject_hyperparams` holds the learning rate in the state, and that is the job's."""

    def leaf(path: Any, new: Any, old: Any) -> Any:
        is_setting = jax.tree_util.GetAttrKey("hyperparams") in path
        return new if is_setting else jnp.where(is_left, old, new)

    return jax.tree.map_with_path(leaf, fresh, kept)


@jax.jit
def checked_loss(delta: Tree, before: Tree, after: Tree, loss: jax.Array) -> jax.Array:
    """A job's loss, or NaN if any of its update is not finite: one number for the host to read."""
    finite = records.all_leaves(jnp.isfinite, delta) & records.stays_finite(before, after)
    return jnp.where(finite, loss, jnp.nan)
