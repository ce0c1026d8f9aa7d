"""What is released, and how the package is layered."""

import ast
import dataclasses
import functools
import inspect
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

import afl_sim as afl
from afl_sim import main, sweep
from afl_sim.experiment.settings.config import settings
from afl_sim.simulation.state import ASM

LAYERS = [
    "base",
    "core timing rewrites",
    "data",
    "models pytorch",
    "clients",
    "aggregators",
    "algorithms privacy",
    "drivers",
    "features",
    "topologies",
    "evaluation",
    "simulation",
    "experiment.checkpointing",
    "experiment.settings experiment.yaml_files experiment.__init__",
    "experiment.canvas experiment.diagrams experiment.plots",
    "experiment.storage",
    "experiment.running",
    "experiment.sweeping experiment.cli experiment.torch_commands",
    "testing main sweep __init__",
]
INTERNAL = {afl.timing.Event: ["lookup"], afl.Plan: [f.name for f in dataclasses.fields(afl.Plan)]}
# Users get these from the package, and never construct them.
GIVEN = (afl.State, afl.Run, afl.LocalStep, afl.timing.Schedule, afl.timing.Statistics)
GIVEN += (afl.timing.Server, afl.timing.Job, afl.models.Predictor, afl.Plan)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters]
    return re.sub(r"<function (\w+\.)?(\S+) at \w+>", r"\2", str(inspect.Signature(bare)))


def surface(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from surface(f"{name}.{member}", getattr(value, member))
    elif not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, tuple):
        yield f"{name}({', '.join(f for f in value._fields if f not in INTERNAL.get(value, ()))})"
    elif issubclass(value, Exception) or value is afl.Config:
        yield name
    else:
        yield name + ("" if value in GIVEN else signature(value.__init__).replace("self, ", ""))
        if value in GIVEN and dataclasses.is_dataclass(value):
            fields = (
                f.name for f in dataclasses.fields(value) if f.name not in INTERNAL.get(value, ())
            )
            yield from (f"{name}.{field}" for field in fields if field[0] != "_")
        for member, item in vars(value).items():
            if member[0] != "_" and inspect.isfunction(item) and item.__name__ == member:
                yield f"{name}.{member}{signature(item)}"
            elif member[0] != "_" and isinstance(item, property | functools.cached_property):
                yield f"{name}.{member}"


def public():
    yield from surface("afl", afl)
    yield from surface("state.asm", ASM)
    yield from (f"config.{path} = {value}" for path, value in settings(afl.Config()).items())
    for module in (main, sweep):
        yield from (f"{module.__name__} --{flag[1]}={flag[2]}" for flag in module._FLAGS)


def test_public_names_signatures_settings_and_flags_are_pinned():
    pinned = (ROOT / "tests/api.txt").read_text().splitlines()
    assert list(public()) == [line for line in pinned if not line.startswith("#")]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer(parts):
    return ".".join(parts[: 2 if parts[0] == "experiment" else 1])


MODULES = {
    path.relative_to(ROOT / "afl_sim").with_suffix("").parts: path
    for path in (ROOT / "afl_sim").rglob("*.py")
}


def test_modules_import_only_from_above():
    depth = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
    for parts, path in MODULES.items():
        for package, *rest in (name.split(".") for name in imports(path)):
            if package == "afl_sim" and rest:
                assert depth[layer(rest)] <= depth[layer(parts)], path
            if parts[0] == "timing":
                assert package != "jax" and "records" not in rest, path
            assert package != "flax" or parts[0] in ("models", "experiment"), path
            if parts[0] in ("clients", "core", "simulation"):
                assert package not in ("threading", "concurrent", "queue"), path


def test_the_core_is_small_and_needs_only_base():
    files = [path for parts, path in MODULES.items() if parts[0] == "core"]
    assert sum(len(path.read_text().splitlines()) for path in files) <= 600
    ours = {name.split(".")[1] for path in files for name in imports(path) if "afl_sim." in name}
    assert ours == {"base", "core"}


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        ("core drivers timing", "priva|epsilon|attack|baseline|centralized|bytes_up|job_bytes"),
        ("core drivers", r"frozen[^=]|\bstats\b|batchnorm|personal|\bkept\b[\"\]]|skipped"),
        ("experiment.settings", "|".join(f'"{name}"' for name in afl.algorithms.__all__)),
        ("experiment.settings", "|".join(f'"{name}"' for name in afl.timing.policies.__all__)),
        ("experiment", r"(sim|simulation)\.(spec|engine|parts)\b"),
    ],
)
def test_a_layer_knows_nothing_of_what_is_built_on_it(folders, words):
    for parts, path in MODULES.items():
        if ".".join(parts).startswith(tuple(folders.split())):
            code = re.sub(r">>> .*|A private cache", "", path.read_text())
            assert not re.findall(words, code, re.IGNORECASE), path


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/extensions/test_*.py")), ids=lambda p: p.stem
)
def test_an_extension_is_short_and_needs_only_public_names(path):
    assert len(path.read_text().splitlines()) <= 80
    assert not re.findall(r"\._[a-z]|patch|setattr", path.read_text())
    public_names = {line.partition("(")[0] for line in public()}
    ours = {name.replace("afl_sim", "afl") for name in imports(path) if "afl_sim." in name}
    assert ours <= public_names


@pytest.mark.slow
def test_a_method_with_its_own_schedule_is_one_file_and_its_name_in_the_index(tmp_path):
    shutil.copytree(ROOT / "afl_sim", tmp_path / "afl_sim")
    folder = tmp_path / "afl_sim/algorithms"
    (folder / "relay.py").write_text(RELAY)
    with (folder / "__init__.py").open("a") as index:
        index.write("from afl_sim.algorithms.relay import relay\n__all__.append('relay')\n")
    command = [sys.executable, "-m", "afl_sim.main", "--workdir=run", "--config.plots=false"]
    flags = [
        "--config.algorithm.name=relay",
        "--config.schedule.hop=3",
        "--config.algorithm.pace=2",
    ]
    for more in ([*flags, "--config.stop.rounds=2"], ["--config.stop.rounds=4"]):
        ended = subprocess.run([*command, *more], cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        assert "schedule   in_turn" in ended.stdout and "one compiled loop" in ended.stdout
    assert afl.load_run(tmp_path / "run").metrics["arrivals"].tolist() == [3, 6, 9, 12]


RELAY = """
from typing import Annotated

from afl_sim.aggregators import mean
from afl_sim.algorithms.protocol import Algorithm, with_defaults
from afl_sim.base import errors
from afl_sim.base.declarations import checked, with_traits


@with_traits(may_ask=False, waits_for_all=True)
@checked
def in_turn(server, *, hop: Annotated[int, errors.COUNT] = 1):
    while True:
        for client in range(hop):
            server.start(client)
            server.take((yield server.wait()))
        server.commit()


@with_defaults({"schedule.policy": in_turn})
@checked
def relay(client, *, pace: Annotated[float, errors.POSITIVE] = 1.0):
    return Algorithm(client, mean(divisor=pace))
"""


def test_experiments_use_no_private_attribute_of_the_core():
    allowed = {
        "_file",
        "_neighbours",
        "_redraw",
        "_of_methods",
        "_replace",
        "_asdict",
        "_fields",
    }  # a config's, and named tuples'
    for parts, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_text())) if parts[0] == "experiment" else ():
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert node.attr in allowed or ast.unparse(node.value) == "self", (path, node.attr)


def test_importing_loads_nothing_slow_and_touches_no_global_state():
    code = """
import sys, jax, absl.flags, afl_sim.main
slow = {"pandas", "matplotlib", "sklearn", "tensorflow_datasets", "orbax.checkpoint"}
assert not slow & set(sys.modules)
assert "config" not in absl.flags.FLAGS
jax.config.update("jax_num_cpu_devices", 3)  # which fails once a back end has started
"""
    subprocess.run([sys.executable, "-c", code], check=True)
