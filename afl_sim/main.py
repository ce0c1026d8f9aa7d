"""Simulates federated learning, or resumes a run.

usage: python -m afl_sim.main [--config=FILE] [--config.a.b=VALUE ...] [--workdir=DIR]

  python -m afl_sim.main --config=configs/async.py --config.algorithm.name=area
  python -m afl_sim.main --workdir=runs/mine --config.stop.rounds=500

docs/config.md lists the settings.
`run FILE.yaml` and `resume DIR` take the flags of the PyTorch AFL-Sim.
"""

import logging
import os
import pathlib
from collections.abc import Sequence

import jax
from absl import flags

from afl_sim import timing
from afl_sim.base import errors
from afl_sim.experiment import cli, torch_commands, yaml_files
from afl_sim.experiment.running import plan, runner
from afl_sim.experiment.settings.build import ends_by_itself
from afl_sim.experiment.settings.config import Config
from afl_sim.experiment.settings.config_files import load_with_flags
from afl_sim.experiment.storage.description import stored_config
from afl_sim.experiment.storage.folder import Folder

_FLAGS = (
    (flags.DEFINE_string, "config", None, "a Python file with get_config(), or AFL-Sim's YAML"),
    (flags.DEFINE_string, "workdir", None, "the run folder; by default a new one under runs/"),
    (flags.DEFINE_bool, "dry_run", False, "validate and print the plan, without training"),
    (flags.DEFINE_string, "export", None, "with --dry_run: write the schedule to this CSV"),
    (flags.DEFINE_string, "coordinator", None, "for several hosts: HOST:PORT, or slurm"),
    (flags.DEFINE_integer, "num_processes", None, "with --coordinator=HOST:PORT"),
    (flags.DEFINE_integer, "process_id", None, "with --coordinator=HOST:PORT, from 0"),
)


def _command(argv: Sequence[str], started: float) -> int:
    argv, learning_rate = torch_commands.translate(argv)
    values, overrides = cli.parse(_FLAGS, argv, __doc__)
    if values.export and not values.dry_run:
        raise errors.InputError("--export needs --dry_run.")
    if values.workdir == "":
        raise errors.InputError("--workdir is empty.")
    _join_hosts(values)
    folder = Folder(values.workdir or pathlib.Path("runs", torch_commands.new_folder_name()))
    stored = folder.description()
    if stored and values.config is None:
        config = cli.apply(stored_config(stored, to_resume=True), overrides)
    elif learning_rate is not None:
        config = cli.apply(yaml_files.load(values.config, learning_rate), overrides)
    else:
        config = load_with_flags(values.config, overrides)
    if values.dry_run:
        return _dry_run(config, folder, values.export)
    status = runner.execute(config, folder, started).summary["status"]
    return cli.INTERRUPTED if status == "interrupted" else 0


def _dry_run(config: Config, folder: Folder, export: str | None) -> int:
    built, _ = runner.prepare(config, folder, folder.description())
    print("\n".join(plan.outline(built) + plan.forecast(built)))
    plan.check(built)
    sim, config = built.simulation, built.config
    if export:
        if config.stop.rounds is config.stop.time is None and not ends_by_itself(config):
            raise errors.InputError("--export needs stop.rounds or stop.time.")
        rounds = config.stop.rounds
        if rounds is None or config.stop.time is not None:
            rounds = 2**31 - 1 if rounds is None else rounds
            found = sim.schedule.statistics(rounds, time=config.stop.time)
            is_open = found.time.max(initial=-1) > found.commit_time.max(initial=-1)
            rounds = len(found.commit_time) + int(is_open)
        if pathlib.Path(export).exists():
            raise errors.InputError(f"--export: {export} exists already.")
        with Folder(export).writing():
            timing.export(sim.schedule, export, rounds)
    return 0


def _join_hosts(values: flags.FlagValues) -> None:
    address, count, index = values.coordinator, values.num_processes, values.process_id
    explicit = address not in (None, "slurm")
    if explicit != (count is not None) or explicit != (index is not None):
        raise errors.InputError(
            "--coordinator=HOST:PORT, --num_processes and --process_id go together."
        )
    if address is None:
        return
    if values.workdir is None:
        raise errors.InputError("Several hosts need a --workdir that all of them can read.")
    # JAX's own service would take SIGTERM from us.
    jax.config.update("jax_enable_preemption_service", False)
    if explicit:
        errors.COUNT.check(num_processes=count)
        errors.whole(0, count - 1).check(process_id=index)
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, count, index, **options)
    elif "SLURM_STEP_NODELIST" not in os.environ:
        raise errors.InputError("--coordinator=slurm needs to be started by srun.")
    else:
        jax.distributed.initialize(cluster_detection_method="slurm")
    if jax.process_index():
        logging.getLogger("afl_sim").setLevel(logging.ERROR)


def main() -> None:
    """The console script `afl-sim`."""
    cli.run(_command)


if __name__ == "__main__":
    main()
