#!/usr/bin/env python3
"""Tunes and scores every bundled method. docs/leaderboard.md has the method and the result.

Run it again to resume. With --add, it runs only your method, and ranks it among the stored scores.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import pathlib
import tempfile
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
from ranking import entries, report, scenarios
from ranking.runs import Trial

import afl_sim as afl

STORED = pathlib.Path(__file__).parents[1] / "docs/leaderboard.csv"

Group = tuple[entries.Entry, list[str]]  # whose scenarios share their compiled code


def groups(file: pathlib.Path | None, attacks: bool) -> list[Group]:
    if file:
        entry = entries.of_file(file)
        return [(entry, [name]) for name in ["Attacked"] * attacks + [*scenarios.SHARED]]
    return [
        *((entry, [*scenarios.SHARED]) for entry in entries.SHARED),
        *((entry, ["Attacked"]) for entry in entries.DEFENCES),
        *((entry, ["Personal"]) for entry in entries.PERSONAL),
    ]


def enter(group: Group, data: pathlib.Path, store: pathlib.Path) -> list[dict[str, object]]:
    return [row for name in group[1] for row in Trial(group[0], name, data, store).rows()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", type=pathlib.Path, help="a config file with your method")
    parser.add_argument("--attacks", action="store_true", help="also rank it among the defences")
    parser.add_argument("--data", type=pathlib.Path, help="Fashion-MNIST's folder; by default TFDS")
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/leaderboard")
    parser.add_argument("--processes", type=int, default=min(8, os.cpu_count()))
    options = parser.parse_args()
    folder, spawn = options.workdir, multiprocessing.get_context("spawn")
    try:
        work = groups(options.add, options.attacks)
        (store := folder / "runs").mkdir(parents=True, exist_ok=True)
        scenarios.prepare(options.data, folder)
        with (
            tempfile.TemporaryDirectory() as fresh,  # for a user's code, which may have changed
            # A new process for each group, since compiled code adds up.
            ProcessPoolExecutor(
                options.processes, spawn, logging.disable, [logging.WARNING], max_tasks_per_child=1
            ) as pool,
        ):
            places = map(itertools.repeat, (folder, pathlib.Path(fresh) if options.add else store))
            scores = pd.DataFrame(itertools.chain(*pool.map(enter, work, *places)))
    except (afl.InputError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    name = f"with_{options.add.stem}" if options.add else "leaderboard"
    shown = {"Attacked": report.defences, "Personal": report.personal}
    tables = [report.shared, *(shown[x] for x in shown if x in set(scores.scenario))]
    scores = pd.concat([pd.read_csv(STORED), scores]) if options.add else scores
    scores.to_csv(folder / f"{name}.csv", index=False)
    report.picture(scores, options.add and options.add.stem).savefig(folder / f"{name}.png")
    print("", *(table(scores) for table in tables), sep="\n")


if __name__ == "__main__":
    main()
