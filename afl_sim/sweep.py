"""Runs a grid of settings, and writes a picture and a table that compare them.

usage: python -m afl_sim.sweep --workdir=DIR [--config=FILE] [--config.a.b=VALUE ...] --vary=...

  python -m afl_sim.sweep --workdir=runs/rules --vary=algorithm.name=plain,area --vary=seed=0,1,2

Running it again finishes what is missing. docs/sweeps.md has more.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from absl import flags

from afl_sim.base import errors
from afl_sim.experiment import cli
from afl_sim.experiment.settings.config import Config
from afl_sim.experiment.settings.config_files import load_config
from afl_sim.experiment.storage.folder import Folder
from afl_sim.experiment.sweeping import slurm, sweeps

_MAX_CELLS = 100_000


_FLAGS: cli.Definitions = (
    (flags.DEFINE_string, "config", None, "a Python file with get_config()"),
    (flags.DEFINE_string, "workdir", None, "the folder of the runs and their comparison"),
    (flags.DEFINE_multi_string, "vary", [], "FIELD=A,B,...: compare these; seeds are averaged"),
    (flags.DEFINE_multi_string, "tune", [], "FIELD=A,B,...: try these, and show the best"),
    (flags.DEFINE_string, "against", "time", "the picture's axis: time, arrivals or round"),
    (flags.DEFINE_float, "target", None, "the accuracy whose first reaching is tabled"),
    (flags.DEFINE_multi_string, "slurm", [], "NAME=VALUE: run a job array, as with time=60"),
)


def _command(argv: Sequence[str], started: float) -> int:
    values, overrides = cli.parse(_FLAGS, argv, __doc__)
    if not values.workdir:
        raise errors.InputError("A sweep needs --workdir=DIR.")
    varied, tuned = _pairs("vary", values.vary), _pairs("tune", values.tune)
    if both := varied.keys() & tuned.keys() or tuned.keys() & sweeps.SEEDS:
        raise errors.InputError(f"{min(both)} cannot be tuned: it is varied, or a seed.")
    grid = {path: [v.strip() for v in text.split(",")] for path, text in (varied | tuned).items()}
    if math.prod(map(len, grid.values())) > _MAX_CELLS:
        raise errors.InputError(f"A sweep may have at most {_MAX_CELLS:,} cells.")
    cells = []
    for texts in itertools.product(*grid.values()):
        choice = dict(zip(grid, texts, strict=True))
        # Loaded for each cell, since a function in the file may refer to its own config.
        config = Config() if values.config is None else load_config(values.config)
        cli.apply(config, [*overrides, *choice.items()])
        name, candidate = (
            ", ".join(f"{path}={choice[path]}" for path in paths if path not in sweeps.SEEDS)
            for paths in (varied, tuned)
        )
        cells.append(sweeps.Cell(name, candidate, config))
    parameters = _slurm_parameters(values.slurm) or None
    table = sweeps.run_cells(cells, values.workdir, values.against, values.target, parameters)
    folder = Folder(values.workdir).path
    print(f"\n{(folder / 'comparison.md').read_text(encoding='utf-8')}")
    counts = ", ".join(f"{n} {status}" for status, n in table["status"].value_counts().items())
    print(f"Cells: {counts}. The picture is {folder / 'comparison.png'}")
    return int(table["status"].isin(["failed", "diverged"]).any())


def _slurm_parameters(texts: Sequence[str]) -> dict[str, Any]:
    """A parameter that takes a list, such as `setup`, may be given several times."""
    lists: dict[str, list[str]] = {}
    for name, _, value in (text.partition("=") for text in texts):
        if name in slurm.LISTS:
            lists.setdefault(name, []).append(value)
    return {**_pairs("slurm", [t for t in texts if t.partition("=")[0] not in lists]), **lists}


def _pairs(flag: str, texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = text.removeprefix("config.").partition("=")
        if not value or name in pairs:
            raise errors.InputError(f"--{flag} takes NAME=VALUE, once for a name, not {text!r}.")
        pairs[name] = value
    return pairs


if __name__ == "__main__":
    cli.run(_command)
