"""One invocation on a run folder: start or resume, train, save, and report."""

import contextlib
import json
import logging
import math
import shlex
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from afl_sim import errors, tables
from afl_sim.execution.hardware import agree
from afl_sim.experiment import checkpoints, observers, packing, plan, plots, summaries
from afl_sim.experiment.build import Built, assemble
from afl_sim.experiment.config import Config, validate
from afl_sim.experiment.description import as_json, check_same, describe
from afl_sim.experiment.folder import Folder
from afl_sim.experiment.packing import Best
from afl_sim.experiment.results import Run
from afl_sim.experiment.stopping import Deadline, deferred_signals
from afl_sim.records import count_bytes
from afl_sim.state import Row, current, make_row

_log = logging.getLogger(__name__)
_PLOT_SECONDS = 5.0
_AGREE_EVERY = 16  # arrivals between hosts' votes on stopping


def run_experiment(
    config: Config, workdir: tables.Path, *, callback: Callable[[Row], object] | None = None
) -> Run:
    """Does what the command does: runs `config` in `workdir`, or resumes the run that is there.

    `callback` gets each new row of metrics. A signal such as Ctrl-C takes effect once the state
    is saved, and so does a `DivergenceError`.
    """
    return execute(config, Folder(workdir), time.monotonic(), callback)


def execute(
    config: Config, folder: Folder, started: float, callback: Callable[[Row], object] | None = None
) -> Run:
    validate(config)
    limits = (config.stop.rounds, config.stop.time, config.stop.accuracy, config.timeout)
    if all(limit is None for limit in limits) and config.schedule.arrivals is None:
        raise errors.InputError("Nothing would end this run: set stop.rounds or stop.time.")
    writes, existed = jax.process_index() == 0, folder.path.exists()
    with contextlib.ExitStack() as stack:
        with _together():
            if resumes := writes and folder.description():
                stack.enter_context(folder.locked())  # before the slow part: refused at once
            before_use = as_json(config)
            built = assemble(config)
            plan.check(built)
            description = describe(built, before_use)
            if writes and not resumes:
                stack.enter_context(folder.locked())
            if stored := writes and folder.description():
                check_same(stored, description, folder.path)
            invocation = _Invocation(built, folder, writes, started)
            signals = stack.enter_context(deferred_signals())
        if passed := invocation.passed_limit():
            if (invocation.summary or {}).get("status") != "finished":
                raise errors.InputError(passed)
            _log.warning("%s It is left as it is.", passed)
        elif stored == description and invocation.is_complete():
            _log.info("%s is already finished.", folder.path)
        else:
            try:
                invocation.run(description, signals, callback)
            except Exception:
                if writes and not stored and not invocation.summary and not invocation.stepped:
                    folder.discard(keep_folder=existed)
                raise
    return Run(folder.path)


@contextlib.contextmanager
def _together() -> Iterator[None]:
    """If one host fails, all do, so that none waits for it for ever."""
    try:
        yield
    except Exception:
        agree(1)
        raise
    if agree(0):
        raise errors.InputError("Another host has stopped with an error: see its output.")


class _Invocation:
    """The newest state and rows, and their way into the folder. Only the first host writes."""

    def __init__(self, built: Built, folder: Folder, writes: bool, started: float) -> None:
        self._built, self._folder, self._writes, self._started = built, folder, writes, started
        self._config, self._sim = built.config, built.simulation
        self._deadline = Deadline(started, self._config.timeout)
        self._state, self._rows = self._sim.init(), b""
        self._best: Best | None = None
        self._row: Row | None = None
        self._observers: list[Callable[[Row], object]] = []
        self.summary, self.stepped = folder.summary(), False
        self._earlier_seconds = self.summary["wall_seconds"] if self.summary else 0.0
        self._step = checkpoints.latest(folder.checkpoints)
        self._saved = int(self._step.name) if self._step else None
        if self._step:
            self._restore(checkpoints.load(self._step))
        elif self.summary and self.summary.get("checkpoint") is not None:
            raise errors.InputError(f"The checkpoints of {folder.path} are gone: it cannot resume.")
        self._round_start = self._state

    def passed_limit(self) -> str | None:
        stop, state = self._config.stop, self._state
        for name, limit, value in (
            ("rounds", stop.rounds, state.version),
            ("time", stop.time, state.time),
        ):
            if limit is not None and value > limit:
                return f"{self._folder.path} is at {value:g}, already past stop.{name}={limit:g}."
        return None

    def is_complete(self) -> bool:
        """Whether an earlier invocation left all that this one would."""
        summary, metrics = self.summary or {}, self._folder.metrics
        if summary.get("status") != "finished" or not self._reason() or jax.process_count() > 1:
            return False
        lines = self._rows.count(b"\n") + self._lacks_last_row()
        stored = metrics.read_bytes() if metrics.exists() else b""
        whole = stored.startswith(self._rows) and stored.count(b"\n") == lines
        return whole and summary.get("checkpoint") == self._saved

    def run(self, description: Any, signals: list[int], callback: Any) -> None:
        with contextlib.ExitStack() as stack:
            with _together():
                if self._writes:
                    self._open(stack, description, callback)
            try:
                status = self._train(signals)
                with _together():
                    self._save()
            except errors.DivergenceError as error:
                self._state = self._round_start  # the fault may already be in the buffer
                with contextlib.suppress(errors.DivergenceError):
                    self._save()
                self._close("diverged", str(error))
                raise
            except Exception as error:
                # Such as a callback's. After a failed write, rows and state may not match.
                if self.stepped and not isinstance(error, errors.InputError):
                    self._save()
                    self._close("interrupted", f"{type(error).__name__} was raised")
                raise
            reasons = {"timeout": "the timeout is near", "interrupted": "a signal came"}
            with _together():
                self._close(status, self._reason() or reasons[status])

    def _restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        self._state, self._best = packing.unpack(*checkpoint[:2], like=self._state)
        self._rows = checkpoint.metrics
        if self._rows:
            self._row = json.loads(self._rows.rstrip().rpartition(b"\n")[2])
        if self._state.arrivals:
            event = self._sim.schedule.event(self._state.arrivals - 1)
            if event is None or not math.isclose(event.time, self._state.time, rel_tol=1e-9):
                raise errors.InputError(
                    f"The schedule no longer gives the arrivals of {self._folder.path}. Does a "
                    "latency function use randomness other than its rng?"
                )

    def _open(self, stack: contextlib.ExitStack, description: Any, callback: Any) -> None:
        folder = self._folder
        folder.write_json("config.json", description)
        if self._step:
            self._summarise("interrupted", "it is running, or was killed")
            with folder.writing():
                checkpoints.set_aside_after(self._step)
        folder.write("metrics.jsonl", self._rows)
        stack.enter_context(folder.logging())
        if self._config.tensorboard:
            self._observers.append(stack.enter_context(observers.tensorboard(folder)))
        self._observers += [callback] if callback else []
        for line in plan.outline(self._built):
            _log.info("%s", line)
        resume = f"python -m afl_sim.main --workdir={shlex.quote(str(folder.path))}"
        _log.info("to resume  %s", resume)
        if self._step:
            _log.info(
                "Resuming at round %d, arrival %d.", self._state.version, self._state.arrivals
            )
        if self._best and self._config.checkpoint.keep_best and not self._best.model:
            _log.warning("The best model so far was not kept; only a better one will be.")

    def _train(self, signals: list[int]) -> str:
        if self._reason():
            return "finished"
        stop, interval = self._config.stop, self._config.checkpoint.interval_seconds
        rounds = None if stop.rounds is None else stop.rounds - self._state.version
        steps = self._sim.stream(
            self._state, rounds, time=stop.time, accuracy=stop.accuracy, every_arrival=False
        )
        progress = observers.Progress(self._state, stop.rounds, self._writes)
        version_bytes, rule_bytes, memory_bytes = map(count_bytes, self._sim._shapes)
        saved, alone = time.monotonic(), jax.process_count() == 1
        with contextlib.closing(steps), contextlib.closing(progress):
            for state, row in steps:
                votes = (
                    alone or state.arrivals // _AGREE_EVERY > self._state.arrivals // _AGREE_EVERY
                )
                self._state, self.stepped = state, True
                if state.version > self._round_start.version:
                    self._round_start = state
                if row:
                    self._record(row)
                progress.update(state, row)
                versions = (state._last_round or {}).get("live_versions", 1)
                size = versions * version_bytes + len(state.memories) * memory_bytes + rule_bytes
                late = self._deadline.near(size)
                due = interval is not None and time.monotonic() - saved >= interval
                if not votes:
                    continue
                vote = agree(3 if signals else 2 if late else int(due))
                if vote > 1 and not self._reason():
                    return "interrupted" if vote == 3 else "timeout"
                if vote == 1:
                    with _together():
                        self._save()
                    saved = time.monotonic()
        return "finished"

    def _reason(self) -> str | None:
        """Why the run is finished, if it is."""
        stop, state, row = self._config.stop, self._state, self._row or {}
        if stop.accuracy is not None and row.get("test_accuracy", -1) >= stop.accuracy:
            return "stop.accuracy is reached"
        if stop.rounds is not None and state.version >= stop.rounds:
            return "stop.rounds is reached"
        event = self._sim.schedule.event(state.arrivals)
        if event is None:
            return self._sim.schedule.ending
        return "stop.time is reached" if stop.time is not None and event.time > stop.time else None

    def _lacks_last_row(self) -> bool:
        return self._state.version > (self._row["round"] if self._row else 0)

    def _record(self, row: Row) -> None:
        self._row = row
        if self._best is None or summaries.score(row) > summaries.score(self._best.row):
            model = current(self._state)[:2] if self._config.checkpoint.keep_best else None
            self._best = Best(row, model)
        if self._writes:
            self._folder.append_row(row)
        for observe in self._observers:
            observe(row)

    def _save(self) -> None:
        if self._writes:
            began = time.monotonic()
            arrays, record = packing.pack(self._state, self._best)
            with self._folder.writing():
                rows = self._folder.metrics.read_bytes()
                checkpoints.save(
                    self._folder.checkpoints, checkpoints.Checkpoint(arrays, record, rows)
                )
            self._saved = max(self._saved or 0, self._state.arrivals)
            self._summarise("interrupted", "it is running, or was killed")
            self._deadline.save_seconds = time.monotonic() - began

    def _close(self, status: str, reason: str) -> None:
        if not self._writes:
            return
        # After the save: a run that is extended later must not keep a row off its grid.
        if status == "finished" and self._lacks_last_row():
            self._record(make_row(self._state, self._sim.evaluate(self._state)))
        drawn = self._config.plots and self._deadline.remaining() > _PLOT_SECONDS
        if status == "finished" and drawn and self._state.version:
            with self._folder.writing():
                plots.write_all(self._built, Run(self._folder.path), self._state.version)
        summaries.log(self._summarise(status, reason), self._state)

    def _summarise(self, status: str, reason: str) -> dict[str, Any]:
        seconds = self._earlier_seconds + time.monotonic() - self._started
        self.summary = {
            "status": status,
            "reason": reason,
            **summaries.results(self._state, self._row or {}, self._best.row if self._best else {}),
            "checkpoint": self._saved,
            "wall_seconds": round(seconds, 3),
        }
        self._folder.write_json("summary.json", self.summary)
        return self.summary
