"""Local training: the worker of the clients."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from afl_sim.base import records
from afl_sim.base.records import Record, Tree
from afl_sim.base.seeding import Stream
from afl_sim.base.tracing import traced
from afl_sim.clients import hooks
from afl_sim.clients.batches import Draw
from afl_sim.clients.client import Client, count_steps
from afl_sim.clients.examples import Holdings
from afl_sim.clients.submodels import Widths
from afl_sim.clients.views import View, plain_loss
from afl_sim.core import Ids, Job, Node, Result, Sampler, Worker
from afl_sim.data.dataset import Batch
from afl_sim.data.federated import Data
from afl_sim.models.task import Task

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
    start: Tree = None  # the one of several models that the job trains


@dataclasses.dataclass(frozen=True)
class Training(Record):
    """A client's node has what it `kept`, and its rule's `memory` of it.

    Attributes:
        models: how many a version has on a first axis, or None without such an axis.
        widths: the sub-models that the clients train, if any.
        largest: the size of the largest client, if a hook reads examples beyond its batch.
        setting_names: of the numbers that a policy gives to each job.
        watch: is told of each such reading while it is traced, and whether that runs the model.
    """

    task: Task
    data: Data
    client: Client
    mean_size: Any = None  # in place of the data's, or for each client that of its edge
    models: int | None = None
    widths: Widths | None = None
    largest: int | None = None
    setting_names: tuple[str, ...] = ()
    watch: Callable[[bool], object] = bool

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
        client, steps = self.client, count_steps(self.client, self.data.units)
        keeps = bool(client.init_state or client.keeps_stats or client.keep_optimizer_state)
        reads = ("kept",) * keeps + ("memory",) * client.reads_memory
        draw = Draw(self.data, client.steps, client.epochs, self.batch_size)
        sampler = Sampler(self.data.train, draw, steps, self.batch_size, bool(client.epochs))
        return Worker(self.finish, reads, self.begin, self.step, sampler=sampler)

    @property
    def consts(self) -> Node:
        consts = {"frozen": self.task.frozen, "server": self.data.server}
        consts |= {"widths": self.widths.of_clients} if self.widths else {}
        return consts | ({"holdings": Holdings.of(self.data)} if self.largest else {})

    def one_model(self, params: Tree) -> Tree:
        """The first, if a version has several."""
        return jax.tree.map(lambda models: models[0], params) if self.models else params

    def view(self, job: Job, progress: Progress) -> View:
        return View(self, job, progress)

    def first_node(self, params: Tree, stats: Tree) -> Node:
        return {"kept": self.initial_kept(params, stats)}

    def initial_kept(self, params: Tree, stats: Tree) -> Kept | None:
        client, params = self.client, self.one_model(params)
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
        state, stats = kept and kept.state, self.first_stats(job)
        if client.begin:
            blank = Progress(params, stats, None, jnp.float32(0), jnp.int32(0), state)
            local = self.view(job, blank).local(Stream.BEGIN)
            like = self.one_model(params)
            params = hooks.call("begin", client.begin, params, state, local, params=like)
        rate, start = self.learning_rate(job), params if self.models else None
        with traced("client.optimizer"):
            optimizer = _with_fresh_keys(client.optimizer(rate).init(params), job.ids)
        if kept and client.keep_optimizer_state:
            optimizer = _continued(optimizer, *kept.optimizer)
        return Progress(params, stats, optimizer, jnp.float32(0), jnp.int32(0), state, start)

    def step(
        self, job: Job, progress: Progress, batch: Batch, count: Any, differentiate: Any
    ) -> Progress:
        client, params, state, ids = self.client, progress.params, progress.state, job.ids
        key = records.key(ids.seed, Stream.JOB, ids.sender, ids.job, progress.steps)
        augment_key, loss_key, rule_key = jax.random.split(key, 3)
        view = self.view(job, progress).replace(differentiate=differentiate)
        view = view.with_batch(batch, count, augment_key, loss_key)
        (value, after), gradient = view.of_step(params)
        stats, reported = after if client.loss else (after, value)
        if client.rule:
            given = gradient, params, view.local(Stream.JOB, key=rule_key)
            gradient = hooks.call("rule", client.rule, *given, gradient=gradient)
        if client.update_state:
            given = params, state, view.local(Stream.JOB, key=jax.random.fold_in(key, 3))
            state = hooks.call("update_state", client.update_state, *given, state=state)
        if isinstance(client.weight_decay, jax.Array) or client.weight_decay:
            gradient = optax.tree.add_scale(gradient, client.weight_decay, params)
        rate = self.learning_rate(job)
        with traced("client.optimizer"):
            optimizer = optax.with_extra_args_support(client.optimizer(rate))
            updates, moments = view.optimized(optimizer, value, gradient)
        params = optax.apply_updates(params, updates)
        moments = records.cast_like(moments, progress.optimizer)
        total = progress.loss + reported.astype(jnp.float32)
        return Progress(params, stats, moments, total, progress.steps + 1, state, progress.start)

    def finish(self, job: Job, progress: Progress) -> Result:
        client, params, state, steps = self.client, progress.params, progress.state, progress.steps
        delta = optax.tree.sub(params, progress.start if self.models else job.start["params"])
        delta = jax.tree.map(jnp.multiply, delta, self.mask(job)) if self.widths else delta
        if client.finish:
            given = params, state, self.view(job, progress).local(Stream.FINISH, delta=delta)
            delta, state = hooks.call("finish", client.finish, *given, delta=delta, state=state)
        further = self.message(job, progress._replace(state=state), delta)
        before = job.start["stats"], job.node.get("kept")
        sent, held = (before[0], progress.stats) if client.keeps_stats else (progress.stats, None)
        optimizer = (progress.optimizer, jnp.bool(True)) if client.keep_optimizer_state else None
        kept = before[1] and Kept(state, held, optimizer)
        loss = checked_loss((delta, further), before, (sent, kept), progress.loss / steps)
        message = {"delta": delta, "stats": sent, "loss": loss, "steps": steps, "message": further}
        message["learning_rate"] = self.learning_rate(job)
        return Result(message, {"kept": kept} if kept else {})

    def message(self, job: Job, progress: Progress, delta: Tree) -> Tree:
        if not self.client.send:
            return None
        local = self.view(job, progress).local(Stream.SEND, delta=delta)
        return hooks.message(self.client.send, progress.params, progress.state, local)

    def mask(self, job: Job) -> Tree:
        """1 for each weight that the job trains, and 0 for the others."""
        return self.widths and self.widths.mask(job)

    def settings(self, job: Job) -> dict[str, jax.Array]:
        if not self.setting_names:
            return {}
        numbers = jax.lax.bitcast_convert_type(job.ids.number_bits, jnp.float32).astype(float)
        settings = dict(zip(self.setting_names, numbers, strict=True))
        given = settings["learning_rate"]  # which is negative if the policy gave none
        return settings | {"learning_rate": jnp.where(given < 0, self._usual_rate(job), given)}

    def server_gradient(self, stats: Tree, consts: Node) -> Callable[[Tree], Tree] | None:
        """Of the mean loss on the server's examples, if it has any."""

        def loss(params: Tree) -> jax.Array:
            batch = self.data.preprocess(jax.tree.map(jnp.asarray, consts["server"]))
            return plain_loss(self, self.task, stats, consts["frozen"], params, batch, key)[0]

        key = jax.random.key(0)
        return jax.grad(loss) if self.data.server else None

    def first_stats(self, job: Job) -> Tree:
        kept = job.node.get("kept")
        return kept.stats if kept and self.client.keeps_stats else job.start["stats"]

    def batch_shapes(self, size: int | None = None) -> Batch:
        """Stands for a batch, by default a local step's, where a function is only traced."""
        return records.rows_like(self.data.train, size or self.batch_size)

    def learning_rate(self, job: Job) -> jax.Array:
        rate = self.settings(job)["learning_rate"] if self.setting_names else self._usual_rate(job)
        return rate * self.relative_size(job) if self.client.scale_by_size else rate

    def _usual_rate(self, job: Job) -> jax.Array:
        version, given = jnp.asarray(job.ids.version, int), self.client.learning_rate
        with traced("client.learning_rate", _RATE_ADVICE):
            return jnp.asarray(given(version) if callable(given) else given, float)

    def relative_size(self, job: Job) -> jax.Array:
        mean = self.mean_size
        mean = len(self.data.clients) / self.data.num_clients if mean is None else mean
        mean = jnp.asarray(mean)[job.ids.sender] if jnp.ndim(mean) else mean
        return jnp.asarray(job.ids.size, int) / mean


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
