"""No run is lost, and none is silently changed."""

import errno
import json
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys
import types

import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_same_bits,
    assert_same_run,
    blobs,
    command,
    contents,
    finish,
    has_rows,
    refused,
    rows,
    small_config,
    small_flags,
    start,
    steps,
    succeeds,
    summary,
    wait_for,
    write_arrivals,
    write_config,
)

import afl_sim as afl
from afl_sim.base.seeding import Stream
from afl_sim.experiment.checkpointing import checkpoints
from afl_sim.experiment.running import stopping

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A run of 8 rounds that has checkpoints at arrivals 25 and 40."""
    base = tmp_path_factory.mktemp("whole")
    succeeds(*small_flags(base), f"--workdir={base}/run", "--config.stop.rounds=5")
    succeeds(f"--workdir={base}/run", "--config.stop.rounds=8")
    return base / "run"


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "moved here")


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("name", ["plain", "area", "mifa"])
@pytest.mark.long_cases("mifa-async", "mifa-sync")
def test_40_arrivals_equal_17_and_23(name, mode, tmp_path):
    flags = [f"--config.algorithm.name={name}", f"--config.schedule.mode={mode}"]
    flags += [*small_flags(tmp_path), "--config.eval_every=2"]
    time = afl.build(small_config(tmp_path, schedule__mode=mode)).schedule.event(16).time
    succeeds(*flags, f"--workdir={tmp_path}/whole")
    succeeds(*flags, f"--workdir={tmp_path}/cut", f"--config.stop.time={time}")
    assert (tmp_path / "cut/checkpoints/17").exists()
    assert [row["round"] for row in rows(tmp_path / "cut")] == [2, 3]
    changes = "--config.stop.time=None", "--config.execution.parallel_clients=1"
    succeeds(f"--workdir={tmp_path}/cut", *changes)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("flag", ["eval_every=1", "eval_every=3", "stop.accuracy=0.5"])
def test_resuming_a_finished_run_changes_nothing(flag, tmp_path):
    succeeds(*small_flags(tmp_path), f"--config.{flag}", f"--workdir={tmp_path}/run")
    before = contents(tmp_path / "run")
    succeeds(f"--workdir={tmp_path}/run")
    assert contents(tmp_path / "run") == before


def test_the_best_model_is_kept_if_asked_for(tmp_path):
    config = small_config(tmp_path, data__validation_fraction=0.2)
    run, sim = afl.run_experiment(config, tmp_path / "run"), afl.build(config)
    best = int(run.metrics["round"][run.metrics["validation_accuracy"].idxmax()])
    assert run.summary["best_round"] == best < 8
    assert_same_bits(run.best_params, steps(sim, sim.init(), 5 * best).params)
    assert_same_bits(run.params, steps(sim, sim.init(), 40).params)
    config.checkpoint.keep_best = False
    other = afl.run_experiment(config, tmp_path / "r")
    with pytest.raises(afl.InputError, match="keep_best"):
        other.best_params  # noqa: B018


def test_a_timeout_saves_and_exits_0(whole, tmp_path):
    succeeds(*small_flags(tmp_path), f"--workdir={tmp_path}/run", "--config.timeout=0.001")
    assert summary(tmp_path / "run")["status"] == "timeout"
    succeeds(f"--workdir={tmp_path}/run", "--config.timeout=None")
    assert_same_run(whole, tmp_path / "run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_process_is_refused(number, tmp_path):
    folder, flags = tmp_path / "run", small_flags(tmp_path)
    process = start(*flags, f"--workdir={folder}", "--config.stop.rounds=1000000")
    wait_for(has_rows(folder, 3), process)
    second = command(f"--workdir={folder}")
    process.send_signal(number)
    ended = finish(process)
    assert "in use by another process" in second.stderr
    assert (ended.returncode, ended.stderr) == (128 + number, "")
    assert summary(folder)["status"] == "interrupted"
    end = f"--config.stop.rounds={summary(folder)['round'] + 2}"
    succeeds(f"--workdir={folder}", end)
    succeeds(*flags, end, f"--workdir={tmp_path}/whole")
    assert_same_run(folder, tmp_path / "whole")


def test_kills_at_random_moments():
    script = [sys.executable, ROOT / "scripts/maintenance/kill_test.py", "--kills=3", "--runs=1"]
    ended = subprocess.run(script, capture_output=True, text=True, timeout=500)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_half_a_row_and_half_a_checkpoint_are_cleared(whole, copy):
    (copy / "checkpoints/40").rename(copy / "checkpoints/partial")
    (copy / "metrics.jsonl").write_bytes((copy / "metrics.jsonl").read_bytes()[:-20])
    assert len(afl.load_run(copy).metrics) == 7
    succeeds(f"--workdir={copy}")
    assert_same_run(whole, copy)
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["25", "40"]


def test_only_two_checkpoints_are_kept_and_lost_metrics_come_back(whole, copy):
    (copy / "metrics.jsonl").unlink()
    succeeds(f"--workdir={copy}")
    assert_same_run(whole, copy)
    succeeds(
        f"--workdir={copy}", "--config.stop.rounds=11", "--config.checkpoint.interval_seconds=0"
    )
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["50", "55"]


def flip(path):
    content = bytearray(path.read_bytes() or b"0")
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] or b"0")


@pytest.mark.parametrize("damage", [flip, truncate, pathlib.Path.unlink])
def test_damage_to_any_file_falls_back_with_a_warning(damage, whole, copy, caplog):
    files = contents(copy / "checkpoints/40")
    for path, content in files.items():
        damage(path)
        assert checkpoints.latest(copy / "checkpoints").name == "25"
        path.write_bytes(content)
    caplog.clear()
    damage(max(files, key=lambda path: len(files[path])))
    succeeds(f"--workdir={copy}")
    assert "40 is damaged" in caplog.text
    assert_same_run(whole, copy)


def test_with_no_intact_checkpoint_nothing_is_deleted(copy):
    for step in ("25", "40"):
        flip(copy / "checkpoints" / step / "state.json")
    before = contents(copy)
    assert "Every checkpoint" in refused(f"--workdir={copy}")
    assert contents(copy) == before
    shutil.rmtree(copy / "checkpoints")
    assert "are gone" in refused(f"--workdir={copy}")


def test_a_full_disk_leaves_the_last_checkpoint(whole, copy, monkeypatch):
    shutil.rmtree(copy / "checkpoints/40")

    def full(step):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "sync", lambda p: "checkpoints" in p.parts and full(p))
        assert "No space left on device" in refused(f"--workdir={copy}")
    assert [path.name for path in (copy / "checkpoints").iterdir()] == ["25"]
    succeeds(f"--workdir={copy}")
    assert_same_run(whole, copy)


def test_a_checkpoint_that_the_system_has_no_room_for_is_one_line(tmp_path):
    flags = *small_flags(tmp_path), "--config.model.name=mlp", f"--workdir={tmp_path}/run"
    succeeds(*flags, "--config.stop.rounds=2")
    process = start(*flags)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    ended = finish(process)
    assert ended.returncode == 2
    assert "Cannot write" in ended.stderr and len(ended.stderr.splitlines()) == 1
    assert checkpoints.latest(tmp_path / "run/checkpoints").name == "10"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("seed=1", "seed was 0 and is now 1"),
        ("client.learning_rate=0.1", "client.learning_rate was 0.05 and is now 0.1"),
        ("algorithm.name=mifa", "algorithm.name was 'plain'"),
        ("schedule.buffer_size=4", "schedule.buffer_size was 5"),
    ],
)
def test_another_experiment_is_refused(flag, message, copy):
    before = contents(copy)
    assert message in refused(f"--workdir={copy}", f"--config.{flag}")
    assert contents(copy) == before


def test_files_may_move_but_not_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trace = write_arrivals(tmp_path / "a.csv", [0, 1, 2] * 9)
    flags = "--workdir=run", "--config.schedule.arrivals=a.csv", "--config.stop.rounds=2"
    succeeds(*small_flags(tmp_path), *flags)
    monkeypatch.chdir(tmp_path / "run")
    (tmp_path / "blobs.npz").rename(data := tmp_path / "elsewhere.npz")
    succeeds("--workdir=.", "--config.data.path=../elsewhere.npz", "--config.stop.rounds=3")
    write_arrivals(trace, [0, 2, 1] * 9)
    assert "content of schedule.arrivals" in refused("--workdir=.")
    write_arrivals(trace, [0, 1, 2] * 9)
    np.savez(data, **blobs() | {"y_test": np.zeros(30, int)})
    assert "content of data" in refused("--workdir=.")


def test_a_folder_of_reference_rows_may_not_change(tmp_path):
    def write(path, scale):
        lines = [f"{scale * np.sin(i)},{scale * np.cos(i)},{i % 2}" for i in range(60)]
        path.write_text("\n".join(["a,b,label", *lines]))

    (public := tmp_path / "public").mkdir()
    write(tmp_path / "rows.csv", 1)
    write(public / "rows.csv", 2)
    workdir, flags = f"--workdir={tmp_path}/run", ("--config.num_clients=5", "--noconfig.plots")
    data = f"--config.data.path={tmp_path}/rows.csv", f"--config.data.reference={public}"
    succeeds(workdir, *flags, *data, "--config.stop.rounds=1")
    stored = json.loads((file := tmp_path / "run/config.json").read_text())
    del stored["contents"]["data.reference"]  # as in an earlier run, which still resumes
    file.write_text(json.dumps(stored))
    succeeds(workdir, "--config.stop.rounds=2")
    succeeds(workdir, "--config.stop.rounds=3")
    write(public / "rows.csv", 100)
    assert "content of data.reference" in refused(workdir, "--config.stop.rounds=4")


def poisoned(tmp_path):
    line = "lambda g, x, s: jax.tree.map(lambda g: g / ((s.client != 2) | (s.version < 1)), g)"
    file = write_config(tmp_path / "c.py", f"config.client.rule = {line}")
    return file, *small_flags(tmp_path), "--config.schedule.rate_sigma=0", f"--workdir={tmp_path}/r"


def test_divergence_is_reported_and_can_be_skipped(tmp_path):
    schedule = afl.build(small_config(tmp_path, schedule__rate_sigma=0)).schedule
    bad = [i for i in range(40) if (e := schedule.event(i)).client == 2 and e.start_version]
    ended, folder = command(*poisoned(tmp_path)), tmp_path / "r"
    assert ended.returncode == 3
    assert f"client 2 in round {bad[0] // 5 + 1} is not finite" in ended.stderr
    assert (summary(folder)["status"], len(rows(folder))) == ("diverged", bad[0] // 5)
    assert checkpoints.latest(folder / "checkpoints").name == str(bad[0] // 5 * 5)
    assert np.isfinite(afl.load_run(folder).params["weights"]).all()
    succeeds(f"--workdir={folder}", "--config.skip_nonfinite")
    assert (summary(folder)["status"], summary(folder)["skipped_updates"]) == ("finished", len(bad))


def test_a_nan_made_in_the_aggregator_leaves_a_run_that_can_go_on(tmp_path):
    def poison(delta, arrival):
        return {k: d * (arrival.version - 3) / (arrival.version - 3) for k, d in delta.items()}

    config = small_config(tmp_path, algorithm__transform=poison)
    with pytest.raises(afl.DivergenceError, match="after round 4"):
        afl.run_experiment(config, tmp_path / "run")
    assert checkpoints.latest(tmp_path / "run/checkpoints").name == "15"
    config.skip_nonfinite = True
    assert afl.run_experiment(config, tmp_path / "run").summary["skipped_updates"] == 5


def test_an_error_in_a_callback_loses_nothing(whole, tmp_path):
    with pytest.raises(ZeroDivisionError):
        afl.run_experiment(
            small_config(tmp_path), tmp_path / "run", callback=lambda r: 1 / (r["round"] - 4)
        )
    assert summary(tmp_path / "run")["checkpoint"] == 20
    succeeds(f"--workdir={tmp_path}/run")
    assert_same_run(whole, tmp_path / "run")


def test_a_limit_that_is_already_passed_relabels_nothing(copy, caplog):
    before = contents(copy)
    succeeds(f"--workdir={copy}", "--config.stop.rounds=2")
    assert "already past stop.rounds=2" in caplog.text
    assert contents(copy) == before


def test_a_collapse_is_warned_of(whole, tmp_path):
    flipped = "lambda d, a: jax.tree.map(lambda d: d * (1 - 99 * (a.version == 7)), d)"
    file = write_config(tmp_path / "c.py", f"config.algorithm.transform = {flipped}")
    succeeds(file, *small_flags(tmp_path), f"--workdir={tmp_path}/run")
    assert "far below that of round" in summary(tmp_path / "run")["warnings"][0]
    assert summary(whole)["warnings"] == []


@pytest.mark.parametrize("name", ["lr[0.1]", "a\\b", "what?*", "{a,b} 100%#ü", "x/[1]/y", "gs:"])
def test_any_name_will_do_for_a_folder(name, whole, tmp_path):
    folder = tmp_path / "runs" / name
    succeeds(*small_flags(tmp_path), f"--workdir={folder}", "--config.stop.rounds=3")
    succeeds(f"--workdir={folder}", "--config.stop.rounds=8")
    assert "Resuming at round 3" in (folder / "log.txt").read_text()
    assert_same_run(whole, folder)
    assert len(list((tmp_path / "runs").iterdir())) == 1


def test_other_random_numbers_from_numpy_are_noticed(copy, monkeypatch):
    stored = json.loads((copy / "config.json").read_text())
    stored["versions"]["numpy"] = "1.26.0"
    (copy / "config.json").write_text(json.dumps(stored))
    draw, before = Stream.rng, contents(copy)
    for changed in (Stream.PARTITION, Stream.LATENCY):
        monkeypatch.setattr(Stream, "rng", lambda s, seed, c=changed: draw(s, seed + (s == c)))
        message = refused(f"--workdir={copy}", "--config.stop.rounds=9")
        assert "draws other random numbers than 1.26.0" in message
        assert contents(copy) == before


def test_a_deadline_keeps_saves_and_steps_apart(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(stopping, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    deadline = stopping.Deadline(started=0.0, timeout=100)
    assert not deadline.near(0)
    with deadline.saving():
        clock.now += 10
    while not deadline.near(0):
        clock.now += 1
    assert 100 - clock.now == 22  # the first whole second under two saves, two steps and the exit
