"""`config.json`: what an experiment is, and the config that it gives back.

Beside `format_version` and every setting as resolved, it has:

- of the settings: what some were `before_resolving`, `config_file`, `earlier_defaults`, whether it
  `has_default_rounds`, and the `noise_multiplier`;
- of the data: `class_names`, `feature_names`, `data_notes`, the kind of `scaling`, `label_scale`,
  digests of the data and traces in `contents`, and a `data_stamp` of its files' sizes and times;
- of the code: digests of the `frozen` parameters, of what it computes in `computations` and of the
  `report_source`, and `code_changes`, `versions` and `toolchain`.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import math
import os
import pathlib
import platform
from typing import Any

import jax
import numpy as np

import afl_sim
from afl_sim.base import errors
from afl_sim.base.declarations import FILE
from afl_sim.base.machines import count_cores
from afl_sim.data import Data
from afl_sim.data.mapped import Mapped, contiguous
from afl_sim.experiment.checkpointing.checkpoints import FORMAT_VERSION
from afl_sim.experiment.settings import provenance
from afl_sim.experiment.settings.build import Built
from afl_sim.experiment.settings.config import (
    Config,
    accepted,
    assign,
    clone,
    is_given,
    settings,
    tagged,
    with_defaults,
)
from afl_sim.experiment.settings.config_files import load_with_extras
from afl_sim.experiment.storage import computations, jaxprs
from afl_sim.experiment.storage.migrations import stored_settings, write_settings
from afl_sim.models import weights
from afl_sim.simulation import inspection

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint")

Description = dict[str, Any]


def as_json(config: Config) -> dict[str, Any]:
    """Every setting by its dotted name. A Python object is a dict with its name."""
    known = accepted(config)

    def convert(path: str, value: Any) -> Any:
        is_file = (
            path in tagged(FILE) and errors.PATH.test(value) and value not in known[path].names
        )
        if isinstance(value, os.PathLike) or is_file:
            return os.path.abspath(os.path.expanduser(value))
        if path == "model.class_weight" and not isinstance(value, str | None):
            return [[str(name), float(weight)] for name, weight in dict(value).items()]
        is_list = type(value) in (list, tuple) and not any(map(callable, value))
        if isinstance(value, np.generic | np.ndarray | jax.Array) or is_list:
            return np.asarray(value).tolist()
        if isinstance(value, float) and math.isinf(value):
            return str(value)  # which JSON has no number for
        if value is None or isinstance(value, int | float | str):
            return value
        return {"python": getattr(value, "__name__", type(value).__name__)}

    return {path: convert(path, value) for path, value in settings(config).items()}


def objects_among(values: dict[str, Any]) -> list[str]:
    """The settings that hold Python objects, in the form that `as_json` gives."""
    return [path for path, value in values.items() if isinstance(value, dict)]


def describe(built: Built, given: Config, stored: Description | None) -> Description:
    """`given` is the config from before the build, which fills in what was left open."""
    config, sim, stored = built.config, built.simulation, stored or {}
    values, before_use = as_json(config), as_json(with_defaults(given))
    description: Description = {"format_version": FORMAT_VERSION}
    write_settings(description, values)
    contents = {} if hides_data(config) else {"data": digest_data(sim.data)}
    of_schedule = [path for path in tagged(FILE) if path.startswith(("schedule.", "topology."))]
    for path in (*of_schedule, "data.reference"):
        if (
            isinstance(table := values[path], str)
            and os.path.isabs(table)
            and os.path.isfile(table)
        ):
            with open(table, "rb") as file:
                contents[path] = hashlib.file_digest(file, "sha256").hexdigest()
    if built.dataset.reference and "data.reference" not in contents:  # a folder
        contents["data.reference"] = _digest(*map(contiguous, built.dataset.reference.values()))
    source = config.data.path
    versions = {"afl_sim": afl_sim.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _PACKAGES}
    earlier = stored.get("computations", {})
    return description | {
        "config_file": config._file,
        "before_resolving": {k: v for k, v in before_use.items() if v != values[k]},
        "has_default_rounds": config.stop.rounds is not None and not is_given(given, "stop.rounds"),
        "class_names": sim.data.class_names,
        "feature_names": built.dataset.feature_names,
        "data_notes": [] if hides_data(config) else list(built.dataset.notes),
        "scaling": built.scaling,
        "label_scale": built.signature.get("label_scale"),
        "earlier_defaults": stored.get("earlier_defaults", {}),
        "noise_multiplier": sim.privacy and sim.privacy.noise_multiplier,
        "contents": contents,
        "data_stamp": provenance.stamp(source) if source and "data" in contents else None,
        "frozen": weights.digests(inspection.Facts(sim).frozen),
        "has_server_model": inspection.Facts(sim).has_server_model,
        "computations": computations.digest_all(sim, objects_among(values), earlier),
        "report_source": _source_of(config.report),
        "code_changes": [],
        "versions": versions,
        "toolchain": _toolchain(built),
    }


def _source_of(function: Any) -> str | None:
    """A digest for plain Python, which has no trace."""
    with contextlib.suppress(OSError, TypeError):
        return jaxprs.digest_of(inspect.getsource(function))
    return None


def hides_data(config: Config) -> bool:
    """A digest would confirm a guess at a private row, so then only the checkpoints hold it."""
    return config.privacy.clip is not None and config.privacy.seed is None


def with_earlier_defaults(config: Config, stored: Description) -> Config:
    """What the config leaves open stays as it was in the stored run."""
    config = clone(config)
    for path, value in stored["earlier_defaults"].items():
        if is_open(config, path):
            assign(config, path, value)
    return config


def is_open(config: Config, path: str) -> bool:
    given, default = settings(config)[path], settings(Config())[path]
    return type(given) is type(default) and given == default and not is_given(config, path)


def digest_data(data: Data) -> str:
    examples = *data.train.values(), *data.test.values(), *(data.validation or {}).values()
    return _digest(*examples, data.clients.astype(np.int64))


def _digest(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.identity() if isinstance(array, Mapped) else array.data)
    return digest.hexdigest()


def _toolchain(built: Built) -> dict[str, Any]:
    """Beside the versions, all that may change a trace or round its constants differently."""
    vector_units = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", [])
    return {
        "afl_sim_source": _source_digest(),
        "machine": " ".join([platform.machine(), *vector_units]),
        "cores": count_cores(),
        "device": inspection.Facts(built.simulation).device,
    }


@functools.cache
def _source_digest() -> str:
    files = sorted(pathlib.Path(afl_sim.__file__).parent.rglob("*.py"))
    return jaxprs.digest_of([file.read_bytes() for file in files])


def stored_config(description: Description, *, to_resume: bool) -> Config:
    """The config of a stored run. `to_resume` runs its config file, if it has Python objects."""
    values, config = stored_settings(description), Config()
    if to_resume and (objects := objects_among(values)):
        file = description["config_file"]
        if file is None or not os.path.isfile(file):
            raise errors.InputError(
                f"This run's {objects[0]} is a Python object from {file or 'a program'}, which is "
                "not at hand. Give it again as `config`."
            )
        config = load_with_extras(file, description.get("extra", {}))
        values = {path: value for path, value in values.items() if path not in objects}
    if to_resume:
        values |= description["before_resolving"]  # a function may read the config that it is in
        values["checkpoint.allow_changed_code"] = False  # it holds for one invocation
        if description.get("has_default_rounds"):  # so that another stop still replaces them
            del values["stop.rounds"]
    for path, value in values.items():
        assign(config, path, value)
    config._file = description["config_file"]
    return config
