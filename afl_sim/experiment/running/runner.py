"""One invocation on a run folder: check that the config belongs there, then start or resume."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

import afl_sim
from afl_sim.base import errors, tables
from afl_sim.core import Row
from afl_sim.experiment.running import plan
from afl_sim.experiment.running.invocation import Invocation
from afl_sim.experiment.running.stopping import deferred_signals, together
from afl_sim.experiment.settings.build import Built, assemble, check_intent, ends_by_itself
from afl_sim.experiment.settings.config import Config, validate, values
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.storage import changes
from afl_sim.experiment.storage.description import Description, describe, with_earlier_defaults
from afl_sim.experiment.storage.folder import Folder
from afl_sim.experiment.storage.results import Run

_log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    built: Built
    description: Description


def run_experiment(
    config: Config, workdir: tables.Path, *, callback: Callable[[Row], object] | None = None
) -> Run:
    """Does what the command does: runs `config` in `workdir`, or resumes the run that is there.

    `callback` gets each new row of metrics. A signal such as Ctrl-C takes effect once the state
    is saved, and so does a `DivergenceError`.
    """
    return execute(config, Folder(workdir), time.monotonic(), callback)


def execute(
    config: Config,
    folder: Folder,
    started: float,
    callback: Callable[[Row], object] | None = None,
    reuse: Reuse | None = None,
) -> Run:
    validate(config)
    limits = *values(config.stop), config.timeout
    if all(limit is None for limit in limits) and not ends_by_itself(config):
        raise errors.InputError("Nothing would end this run: set stop.rounds or stop.time.")
    writes, existed = jax.process_index() == 0, folder.path.exists()
    with contextlib.ExitStack() as stack:
        with together():
            if stored := folder.description() if writes else None:
                stack.enter_context(folder.locked())  # before the slow part: refused at once
                stored = folder.description()
            prepared = prepare(config, folder, stored, reuse)
            plan.check(prepared.built)
            if writes and not stored:
                stack.enter_context(folder.locked())
                if stored := folder.description():  # another process has come and gone meanwhile
                    prepared = prepare(config, folder, stored, reuse)
        with together():  # anew, since hosts draw a secret key together
            invocation = Invocation(*prepared, folder, writes, started)
            signals = stack.enter_context(deferred_signals())
        if passed := invocation.passed_limit():
            if (invocation.summary or {}).get("status") != "finished":
                raise errors.InputError(passed)
            _log.warning("%s It is left as it is.", passed)
        elif stored and changes.is_unchanged(stored, prepared[1]) and invocation.is_complete():
            _log.info("%s is already finished.", folder.path)
        else:
            try:
                invocation.run(signals, callback)
            except Exception:
                if writes and not stored and not invocation.summary and not invocation.stepped:
                    folder.discard(keep_folder=existed)
                raise
    return Run(folder.path)


def prepare(
    config: Config, folder: Folder, stored: Description | None, reuse: Reuse | None = None
) -> Prepared:
    """Builds the experiment, and refuses it if `stored` describes another. Writes nothing."""
    validate(config)
    if not stored:
        return _build_like(config, None, reuse)
    try:
        if reason := stored.get("cannot_resume"):
            raise errors.InputError(f"{folder.path} cannot be resumed: {reason}.")
        built, description = _build_like(config, stored, reuse)
        return Prepared(built, changes.continued(stored, description, built.simulation, folder))
    except errors.InputError as error:
        if (release := stored["versions"]["afl_sim"]) == afl_sim.__version__:
            raise
        way_on = f" To go on from its model, set model.initial={folder.path} in a new `workdir`."
        raise errors.InputError(
            f"{error} The run is from afl_sim {release}, and CHANGELOG.md says what has changed."
            + way_on * (config.privacy.clip is None)  # as a new run's epsilon would begin at 0
        ) from error


def _build_like(config: Config, stored: Description | None, reuse: Reuse | None) -> Prepared:
    """A stored run goes on with the defaults and the noise that it began with."""
    if stored:
        config = with_earlier_defaults(config, stored)
    built = assemble(config, reuse, (stored or {}).get("noise_multiplier"))
    check_intent(config, built, is_new=not stored)
    return Prepared(built, describe(built, config, stored))


def is_finished(
    config: Config, folder: Folder, stored: Description, reuse: Reuse, needs_report: bool
) -> bool:
    """Whether an invocation would leave a sweep's cell as it is. Raises if it would be refused.

    So it does if any row is from other code than today's.
    """
    built, description = prepare(config, folder, stored, reuse)
    if edits := description["code_changes"]:
        cause = f"it was begun with other code for {' or '.join(edits[-1]['settings'])}"
        raise changes.ChangedError(folder.path, cause)
    if needs_report and changes.has_other_report(stored, description):
        raise changes.ChangedError(folder.path, "the source of report has changed")
    invocation = Invocation(built, description, folder, writes=False, started=time.monotonic())
    if passed := invocation.passed_limit():
        raise errors.InputError(passed)
    return changes.is_unchanged(stored, description) and invocation.is_complete()
