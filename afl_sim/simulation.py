"""The facade over the step and its drivers."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from afl_sim.aggregators import Update
from afl_sim.aggregators.attacks import Attack
from afl_sim.algorithms import Algorithm
from afl_sim.algorithms.protocol import lacking, require_schedule
from afl_sim.base import errors
from afl_sim.base.records import Tree, as_arrays, conform, widen
from afl_sim.clients.job import checked_loss
from afl_sim.core import asm, attacked, hyperparameters, predicting
from afl_sim.core.baselines import rearranged
from afl_sim.core.columns import Report
from afl_sim.core.compatibility import check_model, check_schedule, check_state
from afl_sim.core.counts import Row
from afl_sim.core.evaluation import Evaluation
from afl_sim.core.parts import make_parts
from afl_sim.core.private import with_privacy
from afl_sim.core.state import State, make_row, of_client
from afl_sim.core.step import as_update
from afl_sim.data import Data
from afl_sim.drivers import on_grid
from afl_sim.drivers.engine import Engine
from afl_sim.drivers.host import pipeline, stepping
from afl_sim.drivers.machines import shared_entropy
from afl_sim.drivers.options import Execution
from afl_sim.drivers.scan import plans
from afl_sim.drivers.scan.driver import Driver
from afl_sim.drivers.scan.plans import Plan
from afl_sim.drivers.scan.scan import Scanner
from afl_sim.drivers.sharing import at_precision
from afl_sim.models.predictor import Predictor
from afl_sim.models.task import Task
from afl_sim.privacy import Privacy
from afl_sim.privacy.settings import NotPrivateError
from afl_sim.timing import Event, Schedule
from afl_sim.timing.schedule import event_before


class Simulation:
    """A task, its data, a schedule and an algorithm. All methods are pure functions of a `State`.

    Args:
        task: the model and its loss.
        data: the examples, and the clients that hold them.
        schedule: who arrives when.
        algorithm: how clients train, and the server's rule. These four combine freely.
        seed: of the initial model, and of each job's batches and dropout.
        eval_every: rounds between evaluations in `run` and `stream`.
        eval_interval: in place of `eval_every`, a row at 0 and at each multiple of this simulated
            time, for the model of that moment.
        eval_train: also reports `full_loss` and `grad_norm_sq`, of the mean loss over all training
            examples.
        eval_batch_size: test examples in one call.
        eval_per_class: also reports `test_accuracy_per_class`, by the data's `y`.
        eval_per_client: also reports the spread of each metric over the clients.
        eval_totals: also reports the staleness of all arrivals, and the jobs that were not taken.
        test_shared_model: the `test_` columns score the server's model, although clients have
            their own.
        count_bytes: also reports `bytes_up` and `bytes_down`. Bandwidths turn it on.
        report: `state -> {name: number}`, for columns of your own.
        skip_nonfinite: skips and counts updates and rounds that are not finite, where otherwise
            `DivergenceError` is raised.
        privacy: clips updates, adds noise, and reports `epsilon` and `clipped_share`.
        attack: makes some clients attackers, and reports their `attacker_share` of all arrivals.
            The `client_` columns leave them out.
        execution: how `run` and `stream` train jobs. By default it is chosen from the hardware.

    Attributes:
        privacy: as given, with the noise multiplier that was found for its `epsilon`.
        parts: for afl_sim's own use. It may change in any release.
        engine: for afl_sim's own use. It may change in any release.

    Examples:
        >>> import afl_sim as afl
        >>> sim = afl.build(afl.Config())
        >>> state, event = sim.step(sim.init())
        >>> state.arrivals, event.staleness
        (1, 0)
        >>> state, rows = sim.run(state, rounds=2)
        >>> [row["round"] for row in rows]
        [1, 2]
    """

    def __init__(
        self,
        task: Task,
        data: Data,
        schedule: Schedule,
        algorithm: Algorithm,
        *,
        seed: int = 0,
        eval_every: int = 1,
        eval_batch_size: int = 500,
        eval_per_class: bool = False,
        skip_nonfinite: bool = False,
        execution: Execution | None = None,
        eval_per_client: bool = False,
        eval_totals: bool = False,
        report: Report | None = None,
        count_bytes: bool = False,
        privacy: Privacy | None = None,
        test_shared_model: bool = False,
        eval_interval: float | None = None,
        eval_train: bool = False,
        attack: Attack | None = None,
    ) -> None:
        _check_forgotten(algorithm, schedule)
        if algorithm.baseline and privacy:
            raise errors.InputError(f"{algorithm.baseline} sends no updates to make private.")
        if algorithm.baseline:
            data, schedule, algorithm = rearranged(data, schedule, algorithm)
        self.task, self.data, self.algorithm = task, data, algorithm
        if attack:
            data, schedule = attacked.rearranged(data, schedule, attack)
        evaluation = Evaluation(
            every=eval_every,
            interval=eval_interval,
            train=eval_train,
            batch_size=eval_batch_size,
            per_class=eval_per_class,
            per_client=eval_per_client,
            totals=eval_totals,
            shared_model=test_shared_model,
            report=report,
        )
        parts = make_parts(
            task,
            data,
            schedule,
            algorithm,
            seed=seed,
            evaluation=evaluation,
            skip_nonfinite=skip_nonfinite,
            count_bytes=count_bytes,
            is_private=privacy is not None,
        )
        parts = parts if privacy is None else with_privacy(parts, privacy)
        self.parts = attacked.with_attack(parts, attack) if attack else parts
        self.schedule = self.parts.schedule
        self.privacy = self.parts.accountant and self.parts.accountant.privacy
        self.engine = Engine(self.parts, execution or Execution())
        self._driver, self._scanner = Driver(self.engine), Scanner(self.parts)
        if report:
            self._try_report()

    def init(self, params: Tree = None) -> State:
        """The state before any arrival. `params` replaces the task's initial parameters.

        With privacy, each call draws a new secret key, and `params` needs `public_initial`.
        """
        initial, stats = self.parts.initial_model
        if params is not None:
            if self.privacy and not self.privacy.public_initial:
                reason = "they may have learnt these examples. If not, set privacy.public_initial"
                raise NotPrivateError("init's params", reason)
            (initial,) = conform("init's argument", (widen(as_arrays(params)),), params=initial)
        state = self.parts.initial_state((initial, stats), self.engine.home, shared_entropy)
        state, opening = stepping.answer(self.engine, state, event_before(self.schedule, 0))
        return state.replace(asm=asm.create(0, asm.snapshots(state.asm), np.array(opening.lookup)))

    def step(self, state: State) -> tuple[State, Event]:
        """One arrival: the client block, then the server block.

        Returns:
            The state after the arrival that follows `state`, and that arrival's event.
        """
        update, event = self.client_step(state)
        state = self.server_step(state, update)
        if event.question:
            event = event_before(self.schedule.given(state.answers), state.arrivals)
        return state, event

    def client_step(self, state: State) -> tuple[Update, Event]:
        """The client block: fetches the next client's start version, and trains it.

        Returns:
            The update of the arrival that follows `state`, and that arrival's event.
        """
        event = self._next_event(state)
        job = stepping.fetch(self.parts.step, state, event)
        return as_update(job, self.engine.train(job), state.arrivals), event

    def server_step(self, state: State, update: Update) -> State:
        """Buffers the update and replies to its client; at a round's end, makes a version.

        Args:
            state: the one that `client_step` was given.
            update: from `client_step`, as it is or edited with `replace`.
        """
        event = self._next_event(state)
        if update.index != state.arrivals:
            raise errors.InputError(
                f"This update is arrival {update.index}, but the state awaits {state.arrivals}."
            )
        state = hyperparameters.handed_over(state, self.parts.hyperparameters)
        # The update may have been edited since its job checked it.
        before = state.stats, of_client(state, event.client).kept
        conform("The update", (update.kept,), kept=before[1])
        loss = checked_loss(update.delta, before, (update.stats, update.kept), update.loss)
        later, info = stepping.serve(self.engine, state, [update.replace(loss=loss)], [event])
        state = stepping.read(self.engine, state, later, [event], info)
        return stepping.answer(self.engine, state, event)[0]

    def _next_event(self, state: State) -> Event:
        check_state(self.parts, state)
        event = self.schedule.given(state.answers).event(state.arrivals)
        if event is None:
            raise IndexError(f"There is no arrival after {state.arrivals}: {self.schedule.ending}.")
        return event

    def plan(
        self, rounds: int | None = None, *, time: float | None = None, after: State | None = None
    ) -> Plan:
        """The arrivals and batches up to the first of the limits, for `scan`. It trains nothing.

        Args:
            rounds: how many.
            time: as in `run`.
            after: the state that the plan follows. By default, the first.
        """
        (errors.ROUNDS | errors.NONE).check(rounds=rounds)
        (errors.NON_NEGATIVE | errors.NONE).check(time=time)
        if rounds is None and time is None:
            raise errors.InputError("plan needs a limit: rounds or time.")
        if after is not None:
            check_schedule(self.parts, after)
        return plans.make(self.parts, rounds, time, after)

    def scan(
        self, plan: Plan, state: State | None = None, *, algorithm: Algorithm | None = None
    ) -> tuple[State, dict[str, jax.Array]]:
        """`run` as a pure function, which takes `jax.jit`, `jax.vmap` and `jax.grad`.

        Args:
            plan: from `plan` or `afl.stack_plans`.
            state: the one that the plan follows. By default the first, with the plan's version 0.
            algorithm: in place of the simulation's. Its settings may be tracers.

        Returns:
            The last state, and an array for each column of the rows that `run` would give. From a
            divergence on, the metrics are NaN.
        """
        if not isinstance(plan, Plan):
            raise errors.ArgumentError("plan", "must come from sim.plan.")
        # Where this simulation departs from its own algorithm's schedule, that was asked for.
        chosen = lacking(self.algorithm, self.schedule)
        used = algorithm if isinstance(algorithm, Algorithm) else self.algorithm
        missing = lacking(used, plan.origin.parts.schedule)
        require_schedule(
            {name: value for name, value in missing.items() if chosen.get(name) != value},
            "Take the plan from a simulation that is built with it.",
        )
        with at_precision(self.engine.precision):
            return self._scanner.scan(plan, state, algorithm)

    def evaluate(self, state: State) -> Row:
        """The `test_loss`, `test_accuracy` and other metrics of the newest version in `state`."""
        check_model(self.parts, state)
        return self.engine.evaluate(state)

    def evaluate_clients(self, state: State) -> dict[str, np.ndarray]:
        """Each metric on each client's test examples, and the number of those `examples`.

        Clients are evaluated with their personal models in `state`, if they have any. A client
        without test examples has NaN.
        """
        check_model(self.parts, state)
        return self.parts.evaluator.combine_by_client(*self.engine.score_clients(state))

    def predictor(self, trained: Any, client: int | None = None) -> Predictor:
        """The model of `trained`, a state or a `Run`, as a Flax module with its preprocessing.

        Args:
            trained: holds the model.
            client: takes that client's personal model, for which `trained` must be a state.
        """
        kept = None
        if client is None:
            predicting.require_shared_model(self.algorithm.client)
        else:
            trained.client_state(client)  # which checks the index
            kept = of_client(trained, client).kept
        training, initial = self.parts.training, self.parts.initial_model
        return predicting.predictor(training, initial, trained, kept)

    def client_epsilons(self, state: State) -> np.ndarray:
        """Each client's epsilon in `state`. A row's `epsilon` is the largest of them."""
        check_model(self.parts, state)
        if not (self.parts.accountant and state.account):
            raise errors.InputError("client_epsilons needs a simulation with privacy.")
        return self.parts.accountant.of_clients(state.account)

    def _try_report(self) -> None:
        """Finds a bad name or value before any training."""
        try:
            self.evaluate(self.init())
        except errors.InputError:
            raise
        except Exception:  # it may need an arrival, as a mean over the clients seen so far does
            return

    def run(
        self,
        state: State,
        rounds: int | None = None,
        *,
        time: float | None = None,
        accuracy: float | None = None,
        callback: Callable[[Row], object] | None = None,
    ) -> tuple[State, list[Row]]:
        """Steps until the first of the limits, or the schedule's end, with jobs in parallel.

        Args:
            state: where to start. It stays valid.
            rounds: how many more.
            time: no arrival is taken, and no round made, after this simulated time.
            accuracy: stops at the first evaluation that reaches it.
            callback: is called with each row as it comes.

        Returns:
            The last state, and a row of metrics for each evaluation and for the last round.
        """
        if rounds is None and time is None and accuracy is None:
            raise errors.InputError("run needs a limit: rounds, time or accuracy.")
        rows: list[Row] = []

        def report(row: Row) -> None:
            rows.append(row)
            if callback:
                callback(row)

        last = state
        steps = self.stream(
            state, rounds, time=time, accuracy=accuracy, every_arrival=False, every_round=False
        )
        for last, row in steps:  # noqa: B007
            if row:
                report(row)
        if last.version > (rows[-1]["round"] if rows else state.version):
            report(make_row(last, self.evaluate(last)))
        return last, rows

    def stream(
        self,
        state: State,
        rounds: int | None = None,
        *,
        time: float | None = None,
        accuracy: float | None = None,
        every_arrival: bool = True,
        every_round: bool = True,
    ) -> Generator[tuple[State, Row | None], None, None]:
        """`run` as an iterator: the state after each arrival, with a row where one is due.

        Args:
            state: where to start.
            rounds: how many more. Without any limit, it goes on until you stop.
            time: as in `run`.
            accuracy: as in `run`.
            every_arrival: if false, states within a round may be left out, which for a small model
                is faster. The state at the end of each round always comes, and so does the last.
            every_round: if that is false too, so may those of rounds without a row, as in `run`.
        """
        (errors.ROUNDS | errors.NONE).check(rounds=rounds)
        (errors.NON_NEGATIVE | errors.NONE).check(time=time)
        (errors.FRACTION | errors.NONE).check(accuracy=accuracy)
        if accuracy is not None:
            self.parts.evaluator.require_accuracy("accuracy", self.parts.shapes)
        check_state(self.parts, state)
        state = hyperparameters.handed_over(state, self.parts.hyperparameters)
        if not every_arrival and self.engine.compiled:
            steps = self._driver.steps(state, rounds, time, every_round)
        else:
            every_arrival |= bool(self.parts.evaluator.settings.interval)
            steps = pipeline.steps(self.engine, state, rounds, time, every_arrival)
        with contextlib.closing(steps):
            for later, row in on_grid.with_rows(self.engine, state, steps, rounds, time):
                yield later, row
                if row and accuracy is not None and row["test_accuracy"] >= accuracy:
                    return


def _check_forgotten(algorithm: Algorithm, schedule: Schedule) -> None:
    """Another B, bound or policy is the user's choice, but a mode without any is an oversight."""
    if "mode" in dict(schedule.traits.settings):
        unset = {k: pair for k, pair in lacking(algorithm, schedule).items() if pair[1] is None}
        require_schedule(unset, "Make the schedule with it: a policy goes to afl.timing.custom.")
