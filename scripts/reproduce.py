#!/usr/bin/env python3
"""Runs a published experiment, and prints our figures beside the published ones.

Run it again to resume. It exits with 1 if a figure is outside its tolerance, and with 3 if --rounds
made the runs too short to tell.
"""

import argparse
import importlib
import logging
import pathlib
import sys

import numpy as np

NAMES = ["niid_bench", "mcmahan_2nn", "heart", "mushrooms", "pfllib"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--data", type=pathlib.Path, help="the folder with the experiment's files")
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/reproduce")
    parser.add_argument("--rounds", type=int, help="fewer than the publication has")
    parser.add_argument("--seeds", type=int, help="in place of the experiment's own number")
    options = parser.parse_args()
    experiment = importlib.import_module(f"reproductions.{options.name}")
    if not (options.data and any(options.data.glob(experiment.FILES))):
        parser.error(f"--data must be a folder with {experiment.FILES}. {experiment.SOURCE}")
    logging.basicConfig(format="%(message)s")
    rounds, folder = options.rounds or experiment.ROUNDS, options.workdir / options.name
    folder.mkdir(parents=True, exist_ok=True)
    is_whole, agrees = rounds >= experiment.ROUNDS, True
    print("| Figure | Ours | Published | Accepted | Agrees |\n|---|---|---|---|---|")
    for own in experiment.run(options.data, folder, rounds, options.seeds or experiment.SEEDS):
        mean, (low, high) = np.mean(own.values), own.accepted
        spread = f" ± {np.std(own.values, ddof=1):.2g}" if len(own.values) > 1 else " (one seed)"
        agrees &= (is_within := bool(low <= mean <= high))
        verdict = ["no", "yes"][is_within] if is_whole else f"unknown after {rounds} rounds"
        cells = own.name, f"{mean:.3g}{spread}", own.published, f"{low:.3g} to {high:.3g}", verdict
        print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(int(not agrees) if is_whole else 3)


if __name__ == "__main__":
    main()
