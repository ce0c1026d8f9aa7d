"""Calls as a Slurm job array, through submitit."""

import contextlib
import logging
import math
import os
import pathlib
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

from afl_sim.base import errors

Outcome = tuple[str, str]  # a status and its reason

_log = logging.getLogger(__name__)
_MAX_REQUEUES = 10_000
LISTS = ("setup", "teardown", "srun_args")  # the parameters that take several values
_QUEUE_SECONDS = 10.0  # between looks at the queue
_LOST_AFTER = 3  # such looks without the job: its result may be late on a shared disk


def parse(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters in the types that submitit needs. It would pass text on, and fail later."""
    parsed = {"job_name": "afl_sim", "time": 60, **parameters}
    for name, value in parsed.items():
        if name == "time":
            parsed[name] = _minutes(value)
        elif isinstance(value, str) and name in LISTS:
            parsed[name] = [value]
        elif isinstance(value, str) and value.isdecimal():
            parsed[name] = int(value)
        elif isinstance(value, str) and value.lower() in ("true", "false"):
            parsed[name] = value.lower() == "true"
    if parsed.get("exclusive") is False:
        del parsed["exclusive"]  # sbatch has no --exclusive=False
    return parsed


def _minutes(limit: Any) -> int:
    """Slurm's spellings are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. It rounds up, too."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(limit).strip())
    minutes = 0
    if match:
        days, parts = match[1], [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
        minutes = 1440 * int(days or 0) + math.ceil(seconds / 60)
    if not minutes:
        raise errors.InputError(
            f"Slurm's time must be minutes, H:M:S or D-H:M:S, and above 0, not {limit!r:.40}."
        )
    return minutes


class _Requeued:
    """A call that resumes where it stopped, and so can be requeued as it is.

    A run saves at a signal, and then passes it on to submitit. That requeues at SIGUSR2, which
    comes before the time limit, but ignores SIGTERM, which comes when the job is preempted.
    """

    def __init__(self, function: Callable[..., Outcome]) -> None:
        self._function, self._import_path = function, [os.path.abspath(p) for p in sys.path]

    def __call__(self, pickled: bytes) -> Outcome:
        import submitit

        # The arguments may refer to the user's own modules.
        sys.path += [entry for entry in self._import_path if entry not in sys.path]
        while (outcome := self._function(*cloudpickle.loads(pickled)))[0] == "interrupted":
            job = submitit.JobEnvironment()
            if _is_preempted(job.job_id):
                signal.raise_signal(signal.Signals[f"SIG{job.USR_SIG}"])
            # Otherwise Slurm decides: to end here would tell it that the job is complete.
        return outcome

    def checkpoint(self, pickled: bytes) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self, pickled)


def _is_preempted(job_id: str) -> bool:
    """Whether the job is in its grace time. A cancelled one gets SIGTERM too, and must end."""
    report = _ask("scontrol", "show", "job", job_id) or ""
    return "JobState=RUNNING" in report and bool(re.search(r"\bPreemptTime=\d", report))


def _ask(*command: str) -> str | None:
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None


def run_array(
    function: Callable[..., Outcome],
    calls: Sequence[tuple[Any, ...]],
    logs: pathlib.Path,
    parameters: Mapping[str, Any],
) -> list[Outcome]:
    """Waits for all calls. Each gives an outcome, as does a job that is lost."""
    try:
        import submitit
    except ImportError:
        raise errors.InputError("Slurm needs: pip install '.[slurm]'") from None
    try:
        executor = submitit.SlurmExecutor(logs.absolute(), max_num_timeout=_MAX_REQUEUES)
        executor.update_parameters(**parameters)
        jobs = executor.map_array(_Requeued(function), [cloudpickle.dumps(c) for c in calls])
    except (RuntimeError, ValueError, AssertionError) as error:
        raise errors.InputError(f"The job array was not submitted to Slurm: {error}") from error
    _log.info("Submitted %d jobs from %s on. They go on if this stops.", len(jobs), jobs[0].job_id)
    _wait(jobs)
    return [_outcome(job) for job in jobs]


def _wait(jobs: list[Any]) -> None:
    """Until each has a result or has left the queue. submitit asks `sacct`, which may be off."""
    missed = dict.fromkeys((job.job_id for job in jobs), 0)
    options = "--noheader", "--all", "--array", f"--user={os.getuid()}", "--format=%i"
    next_look = time.monotonic() + _QUEUE_SECONDS
    while jobs := [
        job
        for job in jobs
        if missed[job.job_id] < _LOST_AFTER and not job.paths.result_pickle.exists()
    ]:
        time.sleep(min(1, _QUEUE_SECONDS))
        if time.monotonic() >= next_look:
            # If Slurm does not answer, that says nothing of the jobs.
            if (answer := _ask("squeue", *options)) is not None:
                queued = set(answer.split())
                missed = {name: 0 if name in queued else n + 1 for name, n in missed.items()}
            next_look = time.monotonic() + _QUEUE_SECONDS


def _outcome(job: Any) -> Outcome:
    with contextlib.suppress(RuntimeError):
        if job.paths.result_pickle.exists():
            return job.results()[0]
    return "failed", f"the Slurm job {job.job_id} failed or was killed; see {job.paths.stderr}"
