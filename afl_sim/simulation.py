"""The step, and loops over it."""

import collections
import functools
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim import asm, errors, records, server
from afl_sim.aggregators import Aggregator, Population, Update
from afl_sim.aggregators.protocol import conform
from afl_sim.algorithms import Algorithm
from afl_sim.clients import Job, Result, Training, checked_loss
from afl_sim.data import Data
from afl_sim.evaluation import Evaluator, Part
from afl_sim.execution.executors import Executor
from afl_sim.execution.hardware import Execution, Hardware, host
from afl_sim.execution.lookahead import Lookahead
from afl_sim.receipts import Receipt, settle
from afl_sim.records import Tree, as_arrays
from afl_sim.seeding import Stream
from afl_sim.state import Row, State, current, make_row
from afl_sim.task import Task, initial_model
from afl_sim.timing import Event, Schedule


class Simulation:
    """A task, its data, a schedule and an algorithm. All methods are pure functions of a `State`.

    Args:
        task, data, schedule, algorithm: the four parts, which combine freely.
        seed: of the initial model, and of each job's batches and dropout.
        eval_every: rounds between evaluations in `run` and `stream`.
        eval_batch_size: test examples in one call.
        eval_per_class: also reports `test_accuracy_per_class`, by the data's `y`.
        skip_nonfinite: skips and counts updates and rounds that are not finite, where otherwise
            `DivergenceError` is raised.
        execution: how `run` and `stream` train jobs. By default it is chosen from the hardware.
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
    ) -> None:
        errors.SEED.check(seed=seed)
        errors.EVERY.check(eval_every=eval_every)
        if not isinstance(algorithm.aggregator, Aggregator):
            raise errors.ArgumentError("aggregator", "must be an afl.aggregators.Aggregator.")
        if data.num_clients != schedule.num_clients:
            raise errors.InputError(
                f"The data has {data.num_clients} clients, but the schedule {schedule.num_clients}."
            )
        self.task, self.data, self.schedule, self.algorithm = task, data, schedule, algorithm
        self._seed, self._eval_every, self._skip = seed, eval_every, skip_nonfinite
        rule = algorithm.aggregator
        population = Population(data.num_clients, schedule.buffer_size, len(data.clients))
        with jax.default_device(host()):
            key = records.key(jnp.uint32(seed), Stream.INIT)
            self._model = as_arrays(initial_model(task, key))
        self._shapes = jax.eval_shape(
            functools.partial(server.initial, rule, population), *self._model
        )
        training = Training(task, data, algorithm.client)
        hardware = Hardware(execution or Execution(), training, self._shapes, schedule.buffer_size)
        self._hardware, resident = hardware, bool(hardware.choice.batched)
        self._server = server.Server(
            rule, population, data.sizes, seed, skip_nonfinite, hardware.home, hardware.add_width
        )
        self._evaluator = Evaluator(
            task, data, eval_batch_size, eval_per_class, hardware.device, resident
        )
        self._metrics = self._evaluator.names(self._shapes[0])
        if eval_per_class:
            self._require_accuracy("eval_per_class")

    def init(self, params: Tree = None) -> State:
        """The state before any arrival. `params` replaces the task's initial parameters."""
        initial, stats = self._model
        if params is not None:
            (initial,) = conform("init's argument", (as_arrays(params),), params=initial)
        return self._server.init(initial, stats, self.schedule.initial_lookup())

    def step(self, state: State) -> tuple[State, Event]:
        """One arrival: the client block, then the server block."""
        update, event = self.client_step(state)
        return self.server_step(state, update), event

    def client_step(self, state: State) -> tuple[Update, Event]:
        """Fetches the next client's start version, and trains it."""
        event = self._next_event(state)
        start = asm.fetch(state.asm, event.client)
        result = self._hardware.train(self._job(state, event, start))
        return _update(state.arrivals, start, result), event

    def server_step(self, state: State, update: Update) -> State:
        """Buffers the update and replies to its client; after B arrivals, makes the new version."""
        if update.index != state.arrivals:
            raise errors.InputError(
                f"This update is arrival {update.index}, but the state awaits {state.arrivals}."
            )
        # The update may have been edited since its job checked it.
        update = update.replace(loss=checked_loss(update.delta, update.stats, update.loss))
        return settle(state, *self._serve(state, [update], [self._next_event(state)]), self._skip)

    def _serve(
        self, state: State, updates: list[Update], events: list[Event]
    ) -> tuple[State, Receipt]:
        """The server block of consecutive arrivals in one round."""
        state, losses = self._server.add(state, updates, events)
        versions = asm.assign(state.asm, [change for event in events for change in event.before])
        last, sound = events[-1], None
        if last.committed:
            state, snapshot, sound = self._server.commit(state)
            versions = asm.assign(asm.archive(versions, snapshot), last.after)
        state = state.replace(asm=versions, arrivals=state.arrivals + len(events), time=last.time)
        return state, Receipt(events, losses, sound)

    def evaluate(self, state: State) -> Row:
        """The current version's `test_loss`, `test_accuracy` and any other metrics."""
        parts = self._evaluator.parts(current(state))
        return self._evaluator.combine([jax.device_get(part()) for part in parts])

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
            time: no arrival after this simulated time is taken.
            accuracy: stops at the first evaluation that reaches it.
            callback: is called with each row as it comes.

        Returns:
            The last state, and a row of metrics for every `eval_every`-th round and the last.
        """
        if rounds is None and time is None and accuracy is None:
            raise errors.InputError("run needs a limit: rounds, time or accuracy.")
        rows: list[Row] = []

        def report(row: Row) -> None:
            rows.append(row)
            if callback:
                callback(row)

        last = state
        steps = self.stream(state, rounds, time=time, accuracy=accuracy, every_arrival=False)
        for last, row in steps:  # noqa: B007
            if row:
                report(row)
        if last.version > state.version and last.version % self._eval_every:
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
    ) -> Generator[tuple[State, Row | None], None, None]:
        """`run` as an iterator: the state after each arrival, with a row where one is due.

        Without `every_arrival`, states within a round may be left out, which for a small model
        is faster. The state at the end of each round always comes, and so does the last.
        """
        (errors.ROUNDS | errors.NONE).check(rounds=rounds)
        (errors.NON_NEGATIVE | errors.NONE).check(time=time)
        (errors.FRACTION | errors.NONE).check(accuracy=accuracy)
        if accuracy is not None:
            self._require_accuracy("accuracy")
        end = math.inf if rounds is None else (state.version + rounds) * self.schedule.buffer_size

        def event_at(index: int) -> Event | None:
            event = self.schedule.event(index) if index < end else None
            return event if event and (time is None or event.time <= time) else None

        most = 1 if every_arrival else self._server.width or 1
        with self._hardware.executor() as executor:
            steps = self._steps(state, executor, event_at, most)
            for later, row in self._settled(state, steps, executor):
                yield later, row
                if row and accuracy is not None and row["test_accuracy"] >= accuracy:
                    return

    def _steps(
        self, state: State, executor: Executor, event_at: Callable[[int], Event | None], most: int
    ) -> Iterator[tuple[State, Receipt]]:
        """`step` again and again, for up to `most` arrivals at once, with training done ahead."""

        def start(state: State, event: Event) -> asm.Snapshot:
            return asm.snapshots(state.asm)[event.start_version]

        def job(state: State, event: Event) -> Job:
            return self._job(state, event, start(state, event))

        ahead = Lookahead(executor, event_at, job, self.algorithm.client.reads_memory, most)
        while events := ahead.events(state):
            updates = [
                _update(state.arrivals + place, start(state, events[place]), result)
                for place, result in enumerate(ahead.results(state, events))
            ]
            state, receipt = self._serve(state, updates, events)
            yield state, receipt

    def _settled(
        self, state: State, steps: Iterator[tuple[State, Receipt]], executor: Executor
    ) -> Iterator[tuple[State, Row | None]]:
        """Holds states back while they are computed and evaluated, so that the next can start."""
        queue: collections.deque[tuple[State, Receipt, list[Future[Part]]]] = collections.deque()
        lag = executor.lag if self._server.width else 0

        def release() -> tuple[State, Row | None]:
            nonlocal state
            after, receipt, parts = queue.popleft()
            state = settle(state, after, receipt, self._skip)
            results = [part.result() for part in parts]
            return state, make_row(state, self._evaluator.combine(results)) if parts else None

        def evaluation(state: State) -> list[Future[Part]]:
            return [executor.evaluate(part) for part in self._evaluator.parts(current(state))]

        for newest, receipt in steps:
            due = receipt.events[-1].committed and newest.version % self._eval_every == 0
            queue.append((newest, receipt, evaluation(newest) if due else []))
            while queue and (behind := newest.arrivals - queue[0][0].arrivals) >= lag:
                if behind < executor.depth and not all(part.done() for part in queue[0][2]):
                    break
                yield release()
        while queue:
            yield release()

    def _next_event(self, state: State) -> Event:
        event = self.schedule.event(state.arrivals)
        if event is None:
            raise IndexError(f"There is no arrival after {state.arrivals}: {self.schedule.ending}.")
        return event

    def _job(self, state: State, event: Event, start: asm.Snapshot) -> Job:
        client, size = event.client, self.data.sizes.item(event.client)
        memory = state.memory(client) if self.algorithm.client.reads_memory else None
        ids = np.array([self._seed, client, event.job, event.start_version, size], np.uint32)
        return Job(*start, memory, ids)

    def _require_accuracy(self, name: str) -> None:
        if "accuracy" not in self._metrics:
            raise errors.ArgumentError(name, "needs a task with a metric named accuracy.")


def _update(index: int, start: asm.Snapshot, result: Result) -> Update:
    return Update(start.params, result.delta, start.shared, *result[1:], index=index)
