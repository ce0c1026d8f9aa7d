"""What clusters and other platforms ask of us. scripts/maintenance/try_slurm tries a real Slurm."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import types

import cloudpickle
import pytest
from helpers import small_flags, succeeds, summary

import afl_sim as afl
from afl_sim import sweep
from afl_sim.base import machines
from afl_sim.experiment.sweeping import slurm


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), (90, 90), ("4:00:00", 240), ("1:30", 2), ("1-2", 1560), ("1-0:30", 1470)],
)
def test_slurms_spellings_of_time_become_minutes(text, minutes):
    assert slurm.parse({"time": text})["time"] == minutes


@pytest.mark.parametrize("text", ["4h", "0", "1:2:3:4", "-5"])
def test_another_spelling_of_time_is_refused(text):
    with pytest.raises(afl.InputError, match="H:M:S"):
        slurm.parse({"time": text})


def test_setup_lines_and_numbers_come_from_flags():
    flags = ["setup=module load cuda", "cpus_per_task=4", "setup=export A=b", "partition=gpu"]
    parsed = slurm.parse(sweep._slurm_parameters(flags))
    assert parsed["setup"] == ["module load cuda", "export A=b"]
    assert (parsed["cpus_per_task"], parsed["partition"]) == (4, "gpu")


@pytest.fixture
def fake_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("report", "requeued"),
    [
        ("JobState=RUNNING PreemptTime=2026-01-01T10:00:00", True),
        ("JobState=RUNNING PreemptTime=None", False),
        ("JobState=COMPLETING PreemptTime=None", False),
    ],
)
def test_only_a_preempted_job_asks_to_be_requeued(report, requeued, fake_command, monkeypatch):
    fake_command("scontrol", f"echo {report}")
    for name, value in {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    raised, outcomes = [], iter([("interrupted", ""), ("finished", "")])
    monkeypatch.setattr(signal, "raise_signal", raised.append)
    assert slurm._Requeued(lambda: next(outcomes))(cloudpickle.dumps(())) == ("finished", "")
    assert raised == [signal.SIGUSR2] * requeued


def test_a_job_that_leaves_the_queue_without_a_result_has_failed(
    fake_command, tmp_path, monkeypatch
):
    # The queue has the job twice, then does not answer four times, and then lacks it.
    looks = tmp_path / "looks"
    script = f"echo >>'{looks}'; n=$(wc -l <'{looks}'); [ $n -le 2 ] && echo 7_0 || [ $n -gt 6 ]"
    fake_command("squeue", script)
    monkeypatch.setattr(slurm, "_QUEUE_SECONDS", 0.01)
    paths = types.SimpleNamespace(result_pickle=tmp_path / "none", stderr="7_0.err")
    slurm._wait([job := types.SimpleNamespace(job_id="7_0", paths=paths)])
    assert looks.read_text().count("\n") == 9
    status, reason = slurm._outcome(job)
    assert status == "failed" and "7_0.err" in reason


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("5:cpu,cpuacct:/\n4:memory:/slurm/job_7", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("4:memory:/docker/abc\n0::/", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_a_control_group_is_seen(groups, file, tmp_path):
    files = {"proc/self/cgroup": groups, "sys/fs/cgroup/memory.max": "max"}
    for name, text in (files | {f"sys/fs/cgroup/{file}": "12345"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machines.host_memory_limit(tmp_path) == 12345


def test_a_file_system_without_locks_gets_a_warning_and_no_stale_lock(
    tmp_path, monkeypatch, caplog
):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    succeeds(*small_flags(tmp_path), f"--workdir={tmp_path}/run", "--config.stop.rounds=2")
    succeeds(f"--workdir={tmp_path}/run", "--config.stop.rounds=3")
    assert summary(tmp_path / "run")["round"] == 3
    assert "has no locks" in caplog.text


def python(code, **environment):
    options = {"env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", code], **options)


@pytest.mark.slow
def test_the_commands_keep_a_cpu_and_leave_a_remote_cache_alone(tmp_path):
    code = """
import jax
from afl_sim.experiment import cli
cli.keep_the_cpu()
print(jax.config.jax_platforms, jax.config.jax_compilation_cache_dir)
"""  # No back end starts, and nothing is compiled.
    ended = python(code, JAX_PLATFORMS="cuda", JAX_COMPILATION_CACHE_DIR="gs://bucket/cache")
    assert ended.stdout.split() == ["cuda,cpu", "gs://bucket/cache"], ended.stderr


def test_windows_is_pointed_to_wsl():
    assert "WSL" in python("import sys; sys.platform = 'win32'; import afl_sim").stderr
