"""Configs from Python files and from the command line."""

import os
import runpy

from absl import flags
from ml_collections import config_flags

from afl_sim.base import errors, tables
from afl_sim.experiment.settings import imports
from afl_sim.experiment.settings.config import Config, accepted, assign, settings


def load_config(path: tables.Path) -> Config:
    """Runs a Python file, and returns the `Config` that its `get_config()` gives."""
    if not os.path.isfile(path):
        raise errors.InputError(f"{path}: there is no such config file.")
    file = os.path.abspath(path)
    imports.make_neighbours_importable(file)
    try:
        # config_flags' own loader would run every file in one module, from cached bytecode.
        get_config = runpy.run_path(file, run_name="afl_sim_config").get("get_config")
    except SyntaxError as error:
        if error.filename not in (file, None):
            raise
        raise errors.InputError(f"{path}, line {error.lineno}: not Python: {error.msg}.") from None
    config = get_config() if callable(get_config) else None
    if not isinstance(config, Config):
        raise errors.InputError(f"{path}: must define get_config(), which returns an afl.Config.")
    settings(config)  # refuses a value in place of a whole group
    config._file = file
    return config


def override(config: Config, path: str, text: str) -> None:
    """Does what `--config.<path>=<text>` says."""
    accepts = accepted().get(path)
    if accepts is None:
        names = list(settings(config))
        same = [name for name in names if name.endswith(f".{path.rpartition('.')[2]}")]
        hint = errors.suggestion(path, same) or errors.suggestion(path, names)
        raise errors.InputError(f"There is no setting {path}.{hint}")
    value: object = text
    if text.lower() in ("none", "null") and accepts.test(None):
        value = None  # which config_flags cannot spell
    else:
        values, argv = flags.FlagValues(), ["", f"--config.{path}={text}"]
        config_flags.DEFINE_config_dataclass("config", Config(), flag_values=values, sys_argv=argv)
        try:
            values(argv)
            value = values[f"config.{path}"].value
        except flags.IllegalFlagValueError:
            pass  # the check below says what the field accepts
    accepts.check(**{path: value})
    assign(config, path, value)
