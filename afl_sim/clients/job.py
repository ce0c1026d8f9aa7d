"""Local training: the worker of the clients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.base import errors, records
from afl_sim.base.records import Record, Tree
from afl_sim.base.seeding import Stream
from afl_sim.base.tracing import traced
from afl_sim.clients.batches import Draw
from afl_sim.clients.client import Client, LocalStep, count_steps
from afl_sim.core import Ids, Job, Node, Result, Sampler, Worker
from afl_sim.data.dataset import Batch
from afl_sim.data.federated import Data
from afl_sim.models.task import REAL, Task, example_losses, example_weights

_RATE_ADVICE = "Write it as in jnp.where(version < 2, 0.1, 0.01), or use one of optax's schedules."


class Kept(NamedTuple):
    """What a client carries from one of its jobs to the next."""

    state: Tree
    stats: Tree
    optimizer: Tree = None  # its state, and whether a job has left that


class Progress(NamedTuple):
    params: Tree
    stats: Tree
    optimizer: Tree
    loss: jax.Array
    steps: jax.Array
    state: Tree


@dataclasses.dataclass(frozen=True)
class Training(Record):
    """A client's node has what it `kept`, and its rule's `memory` of it."""

    task: Task
    data: Data
    client: Client
    mean_size: Any = None  # in place of the data's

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

    @property
    def worker(self) -> Worker:
        client, steps = self.client, count_steps(self.client, self.data.sizes)
        keeps = bool(client.init_state or client.keeps_stats or client.keep_optimizer_state)
        reads = ("kept",) * keeps + ("memory",) * client.reads_memory
        draw = Draw(self.data, client.steps, client.epochs, self.batch_size)
        sampler = Sampler(self.data.train, draw, steps, self.batch_size, bool(client.epochs))
        return Worker(self.finish, reads, self.begin, self.step, sampler=sampler)

    @property
    def consts(self) -> Node:
        return {"frozen": self.task.frozen, "server": self.data.server}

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
        client, params, kept = self.client, job.start["params"], job.node.get("kept")
        state = kept and kept.state
        if client.begin:
            with traced("client.begin"):
                begun = client.begin(params, state, self._local(job, state, 0, Stream.BEGIN))
            (params,) = records.conform("client.begin", (begun,), params=params)
        rate = self._learning_rate(job)
        with traced("client.optimizer"):
            optimizer = _with_fresh_keys(client.optimizer(rate).init(params), job.ids)
        if kept and client.keep_optimizer_state:
            optimizer = _continued(optimizer, *kept.optimizer)
        stats = kept.stats if kept and client.keeps_stats else job.start["stats"]
        return Progress(params, stats, optimizer, jnp.float32(0), jnp.int32(0), state)

    def step(
        self, job: Job, progress: Progress, batch: Batch, count: Any, differentiate: Any
    ) -> Progress:
        client, params, state, ids = self.client, progress.params, progress.state, job.ids
        key = records.key(ids.seed, Stream.JOB, ids.sender, ids.job, progress.steps)
        augment_key, loss_key, rule_key = jax.random.split(key, 3)
        with traced("The data's augment or preprocess"):
            batch = self.data.augment(batch, augment_key) if self.data.augment else batch
            batch = self.data.preprocess(batch)
        if count is not None:
            batch = {**batch, REAL: jnp.arange(self.batch_size) < count}
        loss = functools.partial(self._loss, progress.stats, job.consts["frozen"])
        (value, stats), gradient = differentiate(loss, params, batch, loss_key)
        local = self._local(job, state, progress.steps, Stream.JOB).replace(
            key=rule_key, gradient=lambda params: differentiate(loss, params, batch, loss_key)[1]
        )
        if client.rule:
            with traced("client.rule"):
                gradient = client.rule(gradient, params, local)
        if client.update_state:
            with traced("client.update_state"):
                local = local.replace(key=jax.random.fold_in(key, 3))
                updated = client.update_state(params, state, local)
            (state,) = records.conform("client.update_state", (updated,), state=state)
        if isinstance(client.weight_decay, jax.Array) or client.weight_decay:
            gradient = optax.tree.add_scale(gradient, client.weight_decay, params)
        rate = self._learning_rate(job)
        with traced("client.optimizer"):
            optimizer = optax.with_extra_args_support(client.optimizer(rate))
            extra = {"value": value, "grad": gradient}
            extra["value_fn"] = lambda params: loss(params, batch, loss_key)[0]
            updates, moments = optimizer.update(gradient, progress.optimizer, params, **extra)
        params = optax.apply_updates(params, updates)
        moments = records.cast_like(moments, progress.optimizer)
        total = progress.loss + value.astype(jnp.float32)
        return Progress(params, stats, moments, total, progress.steps + 1, state)

    def finish(self, job: Job, progress: Progress) -> Result:
        client, params, state, steps = self.client, progress.params, progress.state, progress.steps
        delta = optax.tree.sub(params, job.start["params"])
        if client.finish:
            local = self._local(job, state, steps, Stream.FINISH).replace(delta=delta)
            with traced("client.finish"):
                finished = client.finish(params, state, local)
            delta, state = records.conform("client.finish", finished, delta=delta, state=state)
        before = job.start["stats"], job.node.get("kept")
        sent, held = (before[0], progress.stats) if client.keeps_stats else (progress.stats, None)
        optimizer = (progress.optimizer, jnp.bool(True)) if client.keep_optimizer_state else None
        kept = before[1] and Kept(state, held, optimizer)
        loss = checked_loss(delta, before, (sent, kept), progress.loss / steps)
        message = {"delta": delta, "stats": sent, "loss": loss, "steps": steps}
        message["learning_rate"] = self._learning_rate(job)
        return Result(message, {"kept": kept} if kept else {})

    def server_gradient(self, stats: Tree, consts: Node) -> Callable[[Tree], Tree] | None:
        """Of the mean loss on the server's examples, if it has any."""

        def loss(params: Tree) -> jax.Array:
            batch = self.data.preprocess(jax.tree.map(jnp.asarray, consts["server"]))
            return self._loss(stats, consts["frozen"], params, batch, jax.random.key(0))[0]

        return jax.grad(loss) if self.data.server else None

    def _loss(
        self, stats: Tree, frozen: Tree, params: Tree, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, Tree]:
        counted = batch.get(REAL)
        if not (self.client.epochs and self.task.has_stats):
            batch = {name: array for name, array in batch.items() if name != REAL}
        weights = example_weights(self.task, batch)
        losses, stats = example_losses(self.task, params, stats, batch, key, frozen)
        if weights is None and counted is None:
            return losses.mean(), stats
        weights = jnp.ones_like(losses) if weights is None else weights
        total = weights.sum(where=counted)
        return (weights * losses).sum(where=counted) / jnp.where(total > 0, total, 1), stats

    def batch_shapes(self, size: int | None = None) -> Batch:
        """Stands for a batch, by default a local step's, where a function is only traced."""
        return records.rows_like(self.data.train, size or self.batch_size)

    def _local(self, job: Job, state: Tree, step: Any, stream: Stream) -> LocalStep:
        ids = job.ids
        key = records.key(ids.seed, stream, ids.sender, ids.job)
        return LocalStep(
            job.start["params"],
            job.start["shared"],
            job.node.get("memory"),
            jnp.asarray(ids.sender, int),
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


def _no_gradient(params: Tree) -> Tree:
    raise errors.InputError(
        "local.gradient needs a batch, so client.begin and client.finish cannot use it. "
        "client.rule and client.update_state can."
    )


def _with_fresh_keys(optimizer: Tree, ids: Ids) -> Tree:
    """An optimizer that draws noise starts from its one key, and so would repeat it in each job."""

    def leaf(path: Any, value: Any) -> Any:
        named = jax.tree_util.keystr(path).endswith("key") and jnp.shape(value) == (2,)
        kind = jax.typeof(value)
        if (named and kind.dtype == jnp.uint32) or (records.is_key(kind) and not kind.shape):
            for number in (ids.seed, ids.sender, ids.job):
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
