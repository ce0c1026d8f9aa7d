#!/usr/bin/env python3
"""Runs a published experiment, and prints our figures beside the published ones.

Run it again to resume. It exits with 1 if a figure is outside its tolerance, with 2 on bad input,
and with 3 if --rounds or --seeds made the experiment too small to tell.
"""

import argparse
import importlib
import logging
import pathlib
import sys
from collections.abc import Iterable

import numpy as np
from reproductions import Figure

import afl_sim as afl

NAMES = ["bucketing", "fedproto", "gossip", "heart", "mcmahan_2nn", "mushrooms", "niid_bench"]
NAMES += ["opacus_mnist", "pfedme", "pfllib", "rennala_quadratic", "rescaled_mnist"]


def report(figures: Iterable[Figure], is_whole: bool) -> bool:
    """Prints each figure as it comes, and returns whether all are within their tolerances."""
    print("| Figure | Ours | Published | Accepted | Agrees |\n|---|---|---|---|---|")
    agrees = True
    for own in figures:
        mean, (low, high) = own.center(own.values), own.accepted
        ours = f"{mean:.3g} (one seed)"
        if not np.isfinite(mean):
            ours = "not reached"
        elif len(own.values) > 1:
            ours = f"{mean:.3g} ± {np.std(own.values, ddof=1):.2g}"
        agrees &= (is_within := bool(low <= mean <= high))
        verdict = ["no", "yes"][is_within] if is_whole else "unknown, since it was shortened"
        cells = own.name, ours, own.published, f"{low:.3g} to {high:.3g}", verdict
        print(f"| {' | '.join(cells)} |", flush=True)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--data", type=pathlib.Path, help="the folder with the experiment's files")
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/reproduce")
    parser.add_argument("--rounds", type=int, help="fewer than published, or less time")
    parser.add_argument("--seeds", type=int, help="in place of the experiment's own number")
    options = parser.parse_args()
    experiment = importlib.import_module(f"reproductions.{options.name}")
    for pattern in experiment.FILES:
        if not (options.data and any(path.is_file() for path in options.data.glob(pattern))):
            parser.error(f"--data must be a folder with the file {pattern}. {experiment.SOURCE}")
    rounds = experiment.ROUNDS if options.rounds is None else options.rounds
    seeds = experiment.SEEDS if options.seeds is None else options.seeds
    if not 1 <= rounds <= experiment.ROUNDS or seeds < 1:
        parser.error(f"--rounds must be from 1 to {experiment.ROUNDS}, and --seeds at least 1.")
    logging.basicConfig(format="%(message)s")
    is_whole = rounds == experiment.ROUNDS and seeds >= experiment.SEEDS
    try:
        (folder := options.workdir / options.name).mkdir(parents=True, exist_ok=True)
        agrees = report(experiment.run(options.data, folder, rounds, seeds), is_whole)
    except (afl.InputError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    sys.exit(int(not agrees) if is_whole else 3)


if __name__ == "__main__":
    main()
