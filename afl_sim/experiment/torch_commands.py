"""The PyTorch AFL-Sim's two commands, as the flags of ours."""

import argparse
import logging
import pathlib
import secrets
import time
from collections.abc import Sequence
from typing import NoReturn

from afl_sim.base import errors
from afl_sim.experiment import yaml_files
from afl_sim.experiment.storage.folder import Folder

_log = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise errors.InputError(f"{self.prog}: {message}.")


def new_folder_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def translate(argv: Sequence[str]) -> tuple[list[str], float | None]:
    """Our flags, and any --lr. Further flags are passed on, and so are other commands."""
    if not argv or argv[0] not in ("run", "resume"):
        return list(argv), None
    parser = _Parser(prog=f"afl-sim {argv[0]}", allow_abbrev=False)
    if argv[0] == "resume":
        parser.add_argument("folder")
        parser.add_argument("--timeout", help="seconds for this invocation")
        parser.add_argument("--sim-duration", help="the simulated time to run until")
        options, rest = parser.parse_known_args(argv[1:])
        if Folder(options.folder).description() is None:
            raise errors.InputError(f"{options.folder} holds no run of afl_sim.")
        flags = {"workdir": options.folder, "config.timeout": options.timeout}
        return _flags(flags | {"config.stop.time": options.sim_duration}) + rest, None
    parser.add_argument("config", help="a YAML file of the PyTorch AFL-Sim")
    parser.add_argument("--output-dir", default="outputs", help="where the run's new folder goes")
    parser.add_argument("--data-dir", help="where datasets are downloaded to")
    parser.add_argument("--checkpoint-dir", help="has no effect")
    parser.add_argument("--lr", type=float, help="in place of optimization.learning_rate")
    parser.add_argument("--tag", help="is added to the folder's name")
    parser.add_argument("--dry-run", action="store_true", help="validate and print the plan")
    options, rest = parser.parse_known_args(argv[1:])
    if options.lr is not None and not yaml_files.is_yaml(options.config):
        raise errors.InputError("--lr is for a YAML file. Use --config.client.learning_rate.")
    if options.tag and "/" in options.tag:
        raise errors.InputError("--tag becomes part of a folder's name, so it cannot have a slash.")
    if options.checkpoint_dir:
        _log.warning("--checkpoint-dir has no effect: checkpoints are kept in the run's folder.")
    name = "-".join(filter(None, [new_folder_name(), options.tag]))
    flags = {"config": options.config, "workdir": pathlib.Path(options.output_dir, name)}
    flags |= {"config.data.directory": options.data_dir, "dry_run": options.dry_run or None}
    return _flags(flags) + rest, options.lr


def _flags(values: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]
