"""What both drivers use of a simulation: its kernels, devices and executor."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax

from afl_sim import rewrites
from afl_sim.base.records import host
from afl_sim.clients.job import Job, Result
from afl_sim.core import columns, objective, traces
from afl_sim.core.counts import Row
from afl_sim.core.evaluation import EvalBatch, Scores
from afl_sim.core.parts import Parts
from afl_sim.core.state import State
from afl_sim.data.dataset import Batch
from afl_sim.drivers import options, sharing
from afl_sim.drivers.host import adding
from afl_sim.drivers.host.batched import Batched
from afl_sim.drivers.host.executor import Executor
from afl_sim.drivers.host.kernels import Kernels, with_frozen
from afl_sim.drivers.host.workers import Worker, Workers
from afl_sim.drivers.options import Execution
from afl_sim.drivers.sharing import KernelCache, SharedJit
from afl_sim.rewrites.interpreter import with_rules


class Engine:
    """Calls the pure functions of `parts` as fast as the hardware allows.

    Attributes:
        choice: the `Execution` with every choice made.
        device: this process's first device, which evaluates and trains single jobs.
        home: the device that holds the state.
        adder, commit: call the step's `add` and `commit`.
    """

    def __init__(self, parts: Parts, wish: Execution) -> None:
        self.parts, self.device = parts, options.local_device(wish)
        self.cache = KernelCache() if wish.cache is None else wish.cache
        self.precision = options.matmul_precision(wish)
        shared = sharing.Options(self.cache, wish.rewrite, self.precision)
        self.jit = jit = functools.partial(SharedJit, shared, self.device)

        def rewritten(function: Any, platform: str, batched: bool = False) -> Any:
            rules = rewrites.choose_rules(platform, batched) if wish.rewrite else {}
            return with_rules(function, rules)

        def late_rules(platform: str) -> Any:
            return rewrites.choose_late_rules(platform) if wish.rewrite else {}

        training, example = parts.training, traces.example_job(parts.step, parts.shapes)
        loss = rewritten(training.task.loss, self.device.platform, options.is_batched(wish))
        late = late_rules(self.device.platform)
        training = training.replace(
            task=training.task.replace(loss=loss), tune=functools.partial(with_rules, rules=late)
        )
        self._frozen = jax.device_put(training.task.frozen, self.device)
        self.kernels = Kernels(
            training, example, self.device.platform, with_frozen(jit, self._frozen), jit
        )
        self.choice = options.choose(wish, parts, self.kernels)
        self.parallel_jobs = self.choice.parallel_clients or 1
        self.home = self.device if self.choice.state_on_device else host()
        self.worker = Worker(training, self.kernels, self.device, self.home, jit)
        buffer_size, self._batched = parts.schedule.buffer_size, None
        if self.choice.batched:
            devices = self.choice.devices or ()
            self._batched = Batched(
                training, example, self.parallel_jobs, buffer_size, devices, self.home, jit
            )
        at_home = functools.partial(SharedJit, shared, self.home)
        self.adder = adding.choose(
            parts, self.kernels, self.home.platform, bool(self._batched), at_home
        )
        self.commit = at_home(with_rules(parts.step.commit, late_rules(self.home.platform)))
        score = rewritten(parts.evaluator.score, self.device.platform)
        self._scorers: dict[Any, Any] = collections.defaultdict(lambda: jit(score))  # by shapes
        self._resident: dict[Any, Batch] = {}
        add = functools.partial(objective.add, parts.training)
        self._add_to_objective = jit(rewritten(add, self.device.platform))

    @functools.cached_property
    def compiled(self) -> bool:
        """Whether `run` takes the compiled loop."""
        wish = self.choice.compiled
        return options.is_worth_compiling(self.parts, self.kernels) if wish is None else wish

    def train(self, job: Job) -> Result:
        return self.worker.train([job])[0]

    def evaluate(self, state: State, executor: Executor | None = None) -> Row:
        batches = self.parts.evaluator.batches(state)
        return self.combine(state, batches, self._score_now(state, batches, executor))

    def score_clients(self, state: State) -> tuple[list[EvalBatch], list[Scores]]:
        batches = self.parts.evaluator.batches(state, only_clients=True)
        return batches, self._score_now(state, batches)

    def probe(
        self, state: State, clients: list[int], executor: Executor | None = None, power: float = 1
    ) -> Any:
        batches = self.parts.evaluator.probe_batches(clients)
        scores = self._score_now(state, batches, executor or self._batched)
        return self.parts.evaluator.combine_probe(clients, scores, power)

    def scoring_calls(self, state: State, batches: list[EvalBatch]) -> list[Callable[[], Scores]]:
        """One for each batch, so that they can run side by side."""
        model = jax.device_put((state.params, state.stats), self.device)

        def score(batch: EvalBatch) -> Scores:
            kept = batch.kept and jax.device_put(batch.kept, self.device)
            kernel = self._scorers[bool(kept), len(batch.rows)]
            return kernel(*model, self._batch(batch), kept, self._frozen)

        return [functools.partial(score, batch) for batch in batches]

    def combine(self, state: State, batches: list[EvalBatch], scores: list[Scores]) -> Row:
        row = self.parts.evaluator.combine(batches, scores)
        if self.parts.step.skip_nonfinite:
            row |= {name: int(count) for name, count in columns.skips(state.tally).items()}
        return self.parts.completed(state, row | self._objective(state))

    def _objective(self, state: State) -> Row:
        settings, data = self.parts.evaluator.settings, self.parts.training.data
        if not settings.train:
            return {}
        model, count = jax.device_put((state.params, state.stats), self.device), len(data.clients)
        sums = objective.zeros(state.params)
        for rows in objective.batches(count, settings.batch_size):
            batch = {key: array[rows % count] for key, array in data.train.items()}
            sums = self._add_to_objective(sums, model, batch, rows < count, self._frozen)
        return {name: float(own) for name, own in objective.columns(jax.device_get(sums)).items()}

    def executor(self) -> contextlib.AbstractContextManager[Executor]:
        if self._batched:
            return contextlib.nullcontext(self._batched)
        return contextlib.closing(Workers(self.worker, self.parallel_jobs))

    def __str__(self) -> str:
        kind, jobs = self.device.device_kind, self.parallel_jobs
        if self.compiled:
            return f"one compiled loop on {kind}"
        if self._batched:
            count = len(self.choice.devices or ())
            place = "the device" if self.choice.state_on_device else "the host"
            return f"batches of up to {jobs} jobs on {count} x {kind}, state on {place}"
        return f"{jobs} threads on {kind}" if jobs > 1 else f"one job at a time on {kind}"

    def _score_now(
        self, state: State, batches: list[EvalBatch], executor: Executor | None = None
    ) -> list[Scores]:
        calls = self.scoring_calls(state, batches)
        if executor:
            return [future.result() for future in list(map(executor.evaluate, calls))]
        return [jax.device_get(call()) for call in calls]

    def _batch(self, batch: EvalBatch) -> Batch:
        """The shared model's batches are always the same, so a device that has room keeps them."""
        if not batch.is_fixed or not self._batched:
            return self.parts.evaluator.examples(batch)
        if (key := (batch.name, batch.rows[0])) not in self._resident:
            self._resident[key] = jax.device_put(self.parts.evaluator.examples(batch), self.device)
        return self._resident[key]
