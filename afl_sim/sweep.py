"""Runs a grid of settings, and writes a picture and a table that compare them.

usage: python -m afl_sim.sweep --workdir=DIR [--config=FILE] [--config.a.b=VALUE ...] --vary=...

  python -m afl_sim.sweep --workdir=runs/rules --vary=algorithm.name=plain,area --vary=seed=0,1,2

Running it again finishes what is missing. docs/sweeps.md has more.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from absl import flags

from afl_sim.base import errors
from afl_sim.experiment import cli
from afl_sim.experiment.storage.folder import Folder
from afl_sim.experiment.sweeping import grids, slurm, sweeps
from afl_sim.experiment.sweeping.view import View

_MAX_LINES = 25
_GRID = "[RULE:]FIELD=A,B,..."
_FLAGS: cli.Definitions = (
    (flags.DEFINE_string, "config", None, "a Python file with get_config()"),
    (flags.DEFINE_string, "workdir", None, "the folder of the runs and their comparison"),
    (flags.DEFINE_multi_string, "vary", [], f"{_GRID}: compare these; seeds are averaged"),
    (flags.DEFINE_multi_string, "tune", [], f"{_GRID}: try these; show the best"),
    (flags.DEFINE_string, "against", "time", "the picture's axis: time, arrivals, round or bytes"),
    (flags.DEFINE_float, "target", None, "the value whose first reaching is tabled"),
    (flags.DEFINE_multi_string, "slurm", [], "NAME=VALUE: run a job array, as with time=60"),
    (flags.DEFINE_string, "metric", None, "to compare; by default the model's first, or accuracy"),
    (flags.DEFINE_integer, "last", 1, "score the mean of this many last evaluations"),
    (flags.DEFINE_string, "band", "range", "the band over seeds: range, deviation or quartiles"),
    (flags.DEFINE_string, "center", "mean", "what stands for the seeds: their mean or median"),
    (flags.DEFINE_string, "yscale", None, "the picture's vertical axis: linear or log"),
    (flags.DEFINE_bool, "minimize", None, "less of --metric is better; --nominimize for more"),
    (flags.DEFINE_bool, "retrain", False, "train cells anew whose code or settings have changed"),
    (flags.DEFINE_string, "share", None, "set by a sweep for the processes that help it"),
)


def _command(argv: Sequence[str], started: float) -> int:
    values, overrides = cli.parse(_FLAGS, argv, __doc__)
    if not values.workdir:
        raise errors.InputError("A sweep needs --workdir=DIR.")
    # Or the first process would take three quarters of a GPU that its helpers share.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    view = View(**{field.name: getattr(values, field.name) for field in dataclasses.fields(View)})
    cells = grids.make_cells(values.config, overrides, values.vary, values.tune)
    if values.share:
        sweeps.run_share(cells, values.workdir, view, *map(int, values.share.split("/")))
        return 0
    parameters = _slurm_parameters(values.slurm) or None
    table = sweeps.run_cells(cells, values.workdir, view, parameters, values.retrain, argv)
    folder = Folder(values.workdir).path
    print(f"\n{(folder / 'comparison.md').read_text(encoding='utf-8')}")
    if (file := folder / "grid.md").exists():
        print(file.read_text(encoding="utf-8").partition("\n\n")[0], end="\n\n")
    if (file := folder / "by_client.md").exists():
        text = file.read_text(encoding="utf-8")
        print(text if text.count("\n") <= _MAX_LINES else f"Each client's result is in {file}")
    if (file := folder / "differences.png").exists():
        print(f"Each client's difference from the first row is drawn in {file}")
    counts = ", ".join(f"{n} {status}" for status, n in table["status"].value_counts().items())
    print(f"Cells: {counts}. The picture is {folder / 'comparison.png'}")
    return int(table["status"].isin(["failed", "diverged"]).any())


def _slurm_parameters(texts: Sequence[str]) -> dict[str, Any]:
    """A parameter that takes a list, such as `setup`, may be given several times."""
    parameters: dict[str, Any] = {}
    for text in texts:
        name, _, value = text.partition("=")
        if name in slurm.LISTS:
            parameters.setdefault(name, []).append(value)
        elif value and name not in parameters:
            parameters[name] = value
        else:
            raise errors.InputError(f"--slurm takes NAME=VALUE, once for a name, not {text!r}.")
    return parameters


if __name__ == "__main__":
    cli.run(_command)
