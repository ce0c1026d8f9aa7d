#!/usr/bin/env python3
"""Checks on this machine that a released commit and this checkout give the same bytes.

The release runs each case whole, and again up to the middle of a round. This checkout runs it
whole, and resumes the release's half. The tests cannot do that with the folders in tests/stored,
which another machine would round differently. The checkout runs without the compiled loop,
which 0.3.0 lacks.
"""

import argparse
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import jax
import numpy as np

import afl_sim as afl

ROOT = pathlib.Path(__file__).resolve().parents[2]
OWN = "buffered aggregator client_rule nnx_model linen_model task scaffold npz"
RELEASED = (
    "area ca2fl ditto fadas fedadagrad fedadam fedasync fedavg fedavgm fedbn fedbuff feddyn "
    "fednova fedper fedprox fedvarp fedyogi krum median mifa plain qafel scaffold trimmed_mean"
)
VARIANTS = {
    "mlp": {"model.name": "mlp", "algorithm.name": "fedadam"},
    "mlp, large buffer": {
        "model.name": "mlp",
        "algorithm.name": "krum",
        "schedule.buffer_size": 20,
    },
    "cnn": {"model.name": "cnn", "client.steps": 2},
    "mcmahan_cnn": {"model.name": "mcmahan_cnn", "client.epochs": 1, "client.learning_rate": 0.01},
    "resnet18": {"model.name": "resnet18", "client.steps": 1, "num_clients": 5, "stop.rounds": 3},
    "skipping": {"skip_nonfinite": True, "algorithm.name": "mifa"},
    "many steps": {"client.steps": 150, "client.learning_rate_decay": 0.9},
    "dropout": {"schedule.dropout": 0.2, "schedule.concurrency": 7, "schedule.buffer_size": 35},
    "sync": {"schedule.mode": "sync", "schedule.over_selection": 2, "eval_every": 2},
}


def configs() -> dict[str, afl.Config]:
    import own

    cases = {name: {"algorithm.name": name} for name in RELEASED.split()} | VARIANTS
    cases["fedasync"]["schedule.buffer_size"] = 1
    made = {f"own {name}": own.make(name) for name in OWN.split()}
    for name, settings in cases.items():
        made[name] = config = afl.Config(plots=False)
        for path, value in {"stop.rounds": 6, **settings}.items():
            *section, field = path.split(".")
            setattr(getattr(config, *section) if section else config, field, value)
    return made


def run_all(role: str, names: list[str]) -> None:
    for name in names or configs():
        config = configs()[name]
        if role == "checkout":
            config.execution.compiled = False
        afl.run_experiment(config, f"runs/{name}/{role}")
        if role == "release":
            schedule = afl.build(config).schedule
            config.stop.time = schedule.event(2 * schedule.buffer_size + 1).time
        afl.run_experiment(config, f"runs/{name}/resumed")


def content(folder: pathlib.Path) -> list[bytes]:
    run = afl.load_run(folder)
    leaves = jax.tree.leaves((run.params, run.stats))
    return [
        (folder / "metrics.jsonl").read_bytes(),
        *map(np.ndarray.tobytes, map(np.array, leaves)),
    ]


def distance(first: pathlib.Path, second: pathlib.Path) -> float:
    leaves = (jax.tree.leaves(afl.load_run(folder).params) for folder in (first, second))
    return max(float(np.abs(a - b).max()) for a, b in zip(*leaves, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="such as 9653c88, which is 0.3.0")
    parser.add_argument("cases", nargs="*", help="by default all that the release has")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        return run_all(options.role, options.cases)
    with tempfile.TemporaryDirectory() as name:
        release, work = pathlib.Path(name, "release"), pathlib.Path(name, "work")
        archive = f"--output={release}.tar"
        subprocess.run(["git", "archive", archive, options.commit], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{release}.tar", release)
        shutil.copytree(ROOT / "tests/stored/format_1_own", work)
        cases = options.cases
        for role, package in (("release", release), ("checkout", ROOT)):
            command = [sys.executable, __file__, options.commit, *cases, f"--role={role}"]
            environment = os.environ | {"PYTHONPATH": f"{package}{os.pathsep}{work}"}
            subprocess.run(command, cwd=work, env=environment, check=True)
            cases = sorted(folder.name for folder in (work / "runs").iterdir())
        differing = []
        for case in cases:
            expected = content(work / "runs" / case / "release")
            same = [content(work / "runs" / case / r) == expected for r in ("checkout", "resumed")]
            if not all(same):
                own = (work / "runs" / case / role for role in ("checkout", "resumed"))
                gap = max(distance(work / "runs" / case / "release", folder) for folder in own)
                differing.append(f"{case} (by {gap:.0e})")
        print(f"{len(cases) - len(differing)} of {len(cases)} cases have the same bytes.")
        sys.exit(f"These differ: {', '.join(differing)}" if differing else 0)


if __name__ == "__main__":
    main()
