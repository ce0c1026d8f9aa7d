#!/usr/bin/env python3
"""Four hospitals' accuracy with privacy for each patient, in both modes, beside each alone.

The data is UCI Heart Disease, by Janosi, Steinbrunn, Pfisterer and Detrano.
"""

import argparse
import pathlib

import pandas as pd

import afl_sim as afl

LATENCIES = {"cleveland": 1.0, "hungarian": 2.0, "switzerland": 4.0, "va": 8.0}  # made up
COLUMNS = "age sex pain pressure cholesterol sugar ecg pulse angina depression".split()  # noqa: SIM905
# Round figures for a usual value and spread. Nothing may be fitted on the patients' rows.
SCALES = {"age": (55, 10), "pressure": (130, 20), "cholesterol": (240, 60), "pulse": (140, 25)}
SCALES |= {"depression": (1, 1)} | dict.fromkeys(["sex", "sugar", "angina"], (0.5, 0.5))
CATEGORIES = {"pain": (2, 3, 4), "ecg": (1, 2)}
EPSILONS, SEEDS = (1, 3, 10), 5


def prepare(data: pathlib.Path, hospital: str) -> pd.DataFrame:
    """A missing value gets the usual one. A pressure or a cholesterol of 0 is missing."""
    raw = pd.read_csv(data / f"processed.{hospital}.data", header=None, na_values="?")
    given = raw.iloc[:, : len(COLUMNS)].set_axis(COLUMNS, axis=1)
    given = given.replace({"pressure": 0, "cholesterol": 0}, float("nan"))
    table = {
        name: ((given[name] - usual) / spread).fillna(0) for name, (usual, spread) in SCALES.items()
    }
    table |= {f"{name}_{k}": 1 * (given[name] == k) for name, ks in CATEGORIES.items() for k in ks}
    return pd.DataFrame(table | {"label": 1 * (raw[13] > 0), "client": hospital})


def make(file: pathlib.Path, seed: int, name: str, mode: str, epsilon: float | None) -> afl.Config:
    config = afl.Config(seed=seed, eval_interval=40.0, eval_per_client=True)
    config.data.path, config.data.standardize, config.data.group_column = file, False, False
    config.data.split_by_lot = True  # so that the rows without privacy have the same split
    config.client.steps, config.client.batch_size, config.client.learning_rate = 5, 32, 0.1
    config.algorithm.name, config.schedule.mode, config.schedule.buffer_size = name, mode, 4
    config.schedule.mean_latencies, config.stop.time = list(LATENCIES.values()), 200.0
    if epsilon:
        config.privacy.unit, config.privacy.clip, config.privacy.epsilon = "example", 1.0, epsilon
        config.privacy.seed = 0  # repeatable, on public data
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder with the processed.*.data")
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/compare_hospitals")
    options = parser.parse_args()
    options.workdir.mkdir(parents=True, exist_ok=True)
    table = pd.concat(prepare(options.data, hospital) for hospital in LATENCIES)
    table.to_csv(file := options.workdir / "patients.csv", index=False)
    rows = {"alone": ("local", "sync", None), "alone, epsilon 3": ("local", "sync", 3)}
    for mode in ("sync", "async"):
        rows |= {f"{mode}, epsilon {epsilon}": ("fedavg", mode, epsilon) for epsilon in EPSILONS}
        rows[f"{mode}, no privacy"] = "fedavg", mode, None
    configs = {
        name: [make(file, seed, *row) for seed in range(SEEDS)] for name, row in rows.items()
    }
    afl.run_sweep(configs, options.workdir / "sweep")
    for name in ("comparison.md", "by_client.md"):
        print((options.workdir / "sweep" / name).read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
