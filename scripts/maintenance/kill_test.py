#!/usr/bin/env python3
"""Kills real runs at random moments, and checks that each ends with the uninterrupted run's bytes.

The kills are shared out among the runs, which go through `CASES`. A third come just after a start,
and the rest after a new checkpoint, while saves follow each other closely.
"""

import argparse
import concurrent.futures
import pathlib
import random
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import afl_sim as afl
from afl_sim.experiment.checkpointing import checkpoints

SYNC, PERSONAL = {"schedule.mode": "sync"}, {"eval_per_client": True}
PRIVATE = {"privacy.clip": 0.1, "privacy.noise_multiplier": 0.5, "privacy.seed": 1}
PRIVATE |= {"data.standardize": False}
# Privacy refuses a policy that reacts to losses, so no case has both.
CASES = [
    ("area", {}),
    ("ditto", PERSONAL | {"schedule.policy": "oort"}),
    ("ditto", PERSONAL | PRIVATE | {"privacy.noise": "blt"}),
    ("feddyn", {"schedule.policy": "power_of_choice"}),
    ("fedbuff", PRIVATE | SYNC),
    ("fedper", PERSONAL | PRIVATE | {"model.name": "mlp", "schedule.policy": "ringmaster"}),
    ("qafel", {"schedule.policy": "fedcompass"}),
    ("mifa", SYNC),
    ("fedadam", SYNC),
    ("scaffold", {}),
    ("fedbuff", {"attack.name": "alie", "execution.compiled": True}),
    ("multi_krum", SYNC | {"attack.name": "ipm", "schedule.buffer_size": 10}),
]


def command(folder: pathlib.Path, settings: dict) -> list[str]:
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "afl_sim.main", f"--workdir={folder}", *flags]


def kill_once(folder: pathlib.Path, settings: dict, rng: random.Random, early: bool) -> bool:
    """Returns whether the kill came during a save."""
    log, saved = folder / "log.txt", folder / "checkpoints"

    def progress() -> object:
        if early:
            return log.exists() and log.stat().st_size
        return max((int(path.name) for path in saved.glob("[0-9]*")), default=0)

    before = progress()
    process = subprocess.Popen(command(folder, settings), stdout=subprocess.DEVNULL)
    while process.poll() is None and progress() == before:
        time.sleep(0.01)
    time.sleep(rng.uniform(0, 0.8))
    if process.poll() is not None:
        sys.exit(f"{folder.name} ended by itself, with code {process.returncode}")
    process.kill()
    process.wait()
    return (saved / "partial").exists()


def trial(base: pathlib.Path, index: int, kills: int, seed: int) -> bool:
    name, case = CASES[index % len(CASES)]
    rng, folder = random.Random(f"{seed} {index}"), base / f"{name}-{index}"
    digits = afl.data.load("digits")
    arrays = {
        f"{k}_{split}": v for split in ("train", "test") for k, v in getattr(digits, split).items()
    }
    np.savez(data := folder.with_suffix(".npz"), **arrays)
    settings = {"data.path": data, "algorithm.name": name, "seed": index} | case
    settings |= {"client.learning_rate": 0.01, "eval_every": 2, "plots": False}
    endless = settings | {"stop.rounds": 10**6, "checkpoint.interval_seconds": 0.1}
    in_saves = sum(kill_once(folder, endless, rng, early=k % 3 == 0) for k in range(kills))
    done = (folder / "metrics.jsonl").read_bytes().count(b"\n")
    settings["stop.rounds"] = 2 * done + 21
    runs = []
    for path in (folder, folder.with_suffix(".whole")):
        subprocess.run(command(path, settings), stdout=subprocess.DEVNULL, check=True)
        state = checkpoints.load(checkpoints.latest(path / "checkpoints")).arrays
        leaves = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state)]
        runs.append([(path / "metrics.jsonl").read_bytes(), *leaves])
    verdict = "identical" if runs[0] == runs[1] else "DIFFERENT"
    print(f"{name} {case}: {kills} kills, {in_saves} in a save, {2 * done + 21} rounds: {verdict}")
    return runs[0] == runs[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10 * len(CASES))
    parser.add_argument("--runs", type=int, default=len(CASES))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    each = -(-options.kills // options.runs)
    with tempfile.TemporaryDirectory() as base, concurrent.futures.ThreadPoolExecutor(2) as pool:
        trials = [
            pool.submit(trial, pathlib.Path(base), i, each, options.seed)
            for i in range(options.runs)
        ]
        sys.exit(not all(result.result() for result in trials))


if __name__ == "__main__":
    main()
