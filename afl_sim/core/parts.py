"""A simulation's task, data, schedule and algorithm, made into what the drivers call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from immutables import Map

from afl_sim.aggregators import Aggregator, Population
from afl_sim.aggregators.attacks import Attack, attacked
from afl_sim.algorithms.protocol import Algorithm, count_job_bytes
from afl_sim.base import errors, records
from afl_sim.base.logs import EMPTY
from afl_sim.base.records import Record
from afl_sim.base.seeding import Stream
from afl_sim.base.tracing import traced
from afl_sim.clients.checks import check_training
from afl_sim.clients.client import Client
from afl_sim.clients.job import Training
from afl_sim.core import asm, columns, hyperparameters, traces
from afl_sim.core.columns import Columns, Report
from afl_sim.core.counts import Counts, Row
from afl_sim.core.evaluation import Evaluation, Evaluator, fitted_evaluator
from afl_sim.core.state import State
from afl_sim.core.step import Shapes, Step
from afl_sim.data import Data
from afl_sim.models.frozen import with_frozen
from afl_sim.models.layer_order import find_layers
from afl_sim.models.task import Task, initial_model, with_wide_copy
from afl_sim.privacy.accountant import Accountant
from afl_sim.privacy.mechanism import with_secret
from afl_sim.timing import Schedule
from afl_sim.timing.events import IDLE
from afl_sim.timing.schedule import for_workload, mean_latencies
from afl_sim.timing.workload import Workload


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Parts(Record):
    """Privacy, attacks, bytes and totals each give these parts a rule or columns of their own.

    Attributes:
        initial_model: the parameters and statistics of version 0.
        job_bytes: a job's upload and download, if they are counted.
    """

    step: Step
    evaluator: Evaluator
    schedule: Schedule
    workload: Workload
    initial_model: tuple[Any, Any]
    columns: tuple[Columns, ...] = ()
    report: Report | None = None
    job_bytes: tuple[int, int] | None = None
    accountant: Accountant | None = None
    is_baseline: bool = False
    attack: Attack | None = None

    @property
    def training(self) -> Training:
        return self.step.training

    @functools.cached_property
    def shapes(self) -> Shapes:
        return jax.eval_shape(self.step.init, *self.initial_model)

    @functools.cached_property
    def server_traces(self) -> list[Any]:
        return traces.of_server(self.step, self.shapes)

    @functools.cached_property
    def hyperparameters(self) -> dict[str, jax.Array]:
        with jax.default_device(records.host()):
            return hyperparameters.of_rule(self.step, self.initial_model[0])

    def with_columns(self, more: Columns) -> "Parts":
        return self.replace(columns=(*self.columns, more))

    def with_algorithm(self, algorithm: Algorithm) -> "Parts":
        """For a scan of this simulation's plans. The algorithm may hold tracers."""
        if not isinstance(algorithm, Algorithm):
            raise errors.ArgumentError("algorithm", "must be an afl.Algorithm.")
        training = self.training.replace(client=algorithm.client)
        names = "steps", "epochs", "batch_size"
        for name, given, planned in zip(names, training.work, self.training.work, strict=True):
            if given != planned:
                problem = f"must have the plan's {name}, {planned}, not {given}."
                raise errors.ArgumentError("algorithm's client", problem)
        if self.accountant or self.job_bytes or algorithm.baseline or self.is_baseline:
            raise errors.InputError(
                "A plan with privacy or counted bytes, or of local or centralized, holds for its "
                "own algorithm only. Build a simulation for each."
            )
        step = self.step.replace(training=_for_model(training, self.initial_model))
        return self.replace(step=step).with_rule(algorithm.aggregator)

    def with_rule(self, rule: Aggregator) -> "Parts":
        """Under the attack, if there is one."""
        rule = attacked(rule, self.attack, self.schedule.traits.is_sync) if self.attack else rule
        return self.replace(step=self.step.replace(rule=rule))

    def with_population(self, **of_another_seed: Any) -> "Parts":
        population = self.step.population.replace(**of_another_seed)
        return self.replace(step=self.step.replace(population=population))

    def initial_state(self, model: Any, device: Any, entropy: Callable[[], bytes]) -> State:
        """Nobody has a job yet, as a policy may want to probe this state first."""
        with jax.default_device(device):
            snapshot, (aggregator, tally), newcomer = self.step.init(*model)
            aggregator = with_secret(aggregator, entropy)
        arrays = jax.device_put((snapshot, aggregator, newcomer, tally), device)
        lookup = np.full(self.schedule.num_clients, IDLE, np.int32)
        return self.opening(asm.create(0, {0: arrays[0]}, lookup), *arrays[1:])

    def opening(self, history: asm.ASM, aggregator: Any, newcomer: Any, tally: Any) -> State:
        return State(
            arrivals=0,
            time=0.0,
            asm=history,
            aggregator=aggregator,
            clients=Map(),
            newcomer=newcomer,
            tally=tally,
            counts=Counts(self.schedule.buffer_size),
            hyperparameters=self.hyperparameters,
            account=self.accountant.open_account() if self.accountant else None,
            losses=EMPTY if self.schedule.traits.may_ask else None,
        )

    def accounted(self, state: State) -> State:
        """With the round that has just ended in its account of privacy, if there is one."""
        if not (self.accountant and state.account):
            return state
        return state.replace(account=self.accountant.after_round(state.account, state.aggregator))

    def completed(self, state: State, row: Row) -> Row:
        """An evaluation, with the columns that come from the state."""
        for more in self.columns:
            row = row | more(state)
        return row | columns.reported(self.report, state, row) if self.report else row


def make_parts(
    task: Task,
    data: Data,
    schedule: Schedule,
    algorithm: Algorithm,
    *,
    seed: int,
    evaluation: Evaluation,
    skip_nonfinite: bool,
    count_bytes: bool,
    is_private: bool,
) -> Parts:
    errors.BOOLEAN.check(count_bytes=count_bytes)
    errors.SEED.check(seed=seed)
    if not isinstance(algorithm.aggregator, Aggregator):
        raise errors.ArgumentError("aggregator", "must be an afl.aggregators.Aggregator.")
    if data.num_clients != schedule.num_clients:
        raise errors.InputError(
            f"The data has {data.num_clients} clients, but the schedule {schedule.num_clients}."
        )
    training, model, narrow = prepare_training(task, data, algorithm.client, seed)
    check_training(training, model)
    sizes = data.num_clients, schedule.buffer_size, len(data.clients)
    # Without the transfers at first, whose size depends on what the rule shares.
    population = Population(*sizes, schedule.traits.rounds_vary, mean_latencies(schedule))
    step = Step(training, algorithm.aggregator, population, seed, skip_nonfinite)
    shapes, job_bytes = jax.eval_shape(step.init, *model), None
    if count_bytes or schedule.traits.has_transfers:
        chosen = algorithm.replace(client=training.client)
        job_bytes = count_job_bytes(chosen, narrow[0], narrow[1], shapes.snapshot.shared)
    workload = training.workload(job_bytes or (0, 0), is_private)
    schedule = for_workload(schedule, workload)
    if schedule.traits.has_transfers:
        step = step.replace(population=population.replace(mean_latencies=mean_latencies(schedule)))
    parts = Parts(
        step=step,
        evaluator=fitted_evaluator(training, evaluation, shapes),
        schedule=schedule,
        workload=workload,
        initial_model=model,
        columns=(columns.totals,) if evaluation.totals else (),
        report=evaluation.report,
        job_bytes=job_bytes,
        is_baseline=bool(algorithm.baseline),
    )
    if job_bytes:
        parts = parts.with_columns(functools.partial(columns.transfers, job_bytes))
    return parts


def prepare_training(
    task: Task, data: Data, client: Client, seed: int
) -> tuple[Training, Any, Any]:
    """Also gives version 0: as it is stored, and in the types in which it computes."""
    with jax.default_device(records.host()):
        model = records.as_arrays(initial_model(task, records.key(jnp.uint32(seed), Stream.INIT)))
        if task.check:
            own = Training(task, data, client)
            task.check(*model, _batch(own), data, own.has_short_batches)
        task, model = with_frozen(task, model)
        task, wide = with_wide_copy(task, model)
    return _for_model(Training(task, data, client), wide), wide, model


def _for_model(training: Training, model: Any) -> Training:
    if not (choose := training.client.for_layers):
        return training
    return training.replace(client=choose(find_layers(training.task, model, _batch(training))))


def _batch(training: Training) -> Any:
    with traced("The data's preprocess"):
        return jax.eval_shape(training.data.preprocess, training.batch_shapes())
