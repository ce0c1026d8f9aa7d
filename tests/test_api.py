"""What is released, and how the package is layered."""

import ast
import dataclasses
import functools
import inspect
import re
import subprocess
import sys

from helpers import ROOT

import afl_sim as afl
from afl_sim import asm, main, sweep
from afl_sim.experiment.config import settings

LAYERS = [
    "errors seeding tables",
    "timing",
    "records loops data",
    "models task flax_models",
    "clients",
    "aggregators algorithms",
    "asm state",
    "server receipts evaluation",
    "execution",
    "simulation",
    "experiment",
    "testing main sweep __init__",
]
# Users get these from the package, and never construct them.
GIVEN = (afl.State, afl.Run, afl.LocalStep, afl.timing.Schedule, afl.timing.Statistics, asm.ASM)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def surface(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from surface(f"{name}.{member}", getattr(value, member))
    elif not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, Exception) or value is afl.Config:
        yield name
    else:
        yield name + ("" if value in GIVEN else signature(value.__init__).replace("self, ", ""))
        if value in GIVEN and dataclasses.is_dataclass(value):
            yield from (f"{name}.{f.name}" for f in dataclasses.fields(value) if f.name[0] != "_")
        for member, item in vars(value).items():
            if member[0] != "_" and inspect.isfunction(item) and item.__name__ == member:
                yield f"{name}.{member}{signature(item)}"
            elif member[0] != "_" and isinstance(item, property | functools.cached_property):
                yield f"{name}.{member}"


def public():
    yield from surface("afl", afl)
    yield from surface("state.asm", asm.ASM)
    yield from (f"config.{path} = {value}" for path, value in settings(afl.Config()).items())
    for module in (main, sweep):
        yield from (f"{module.__name__} --{flag[1]}={flag[2]}" for flag in module._FLAGS)


def test_public_names_signatures_settings_and_flags_are_pinned():
    assert list(public()) == (ROOT / "tests/api.txt").read_text().splitlines()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_modules_import_only_from_above():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
    for path in (ROOT / "afl_sim").rglob("*.py"):
        own = path.relative_to(ROOT / "afl_sim").parts[0].removesuffix(".py")
        for package, *rest in (name.split(".") for name in imports(path)):
            if package == "afl_sim" and rest:
                assert depth[rest[0]] <= depth[own], path
            assert package != "jax" or depth[own] > depth["timing"], path
            assert package != "flax" or own in ("models", "flax_models", "experiment"), path


def test_importing_loads_nothing_slow_and_touches_no_global_state():
    code = """
import sys, jax, absl.flags, afl_sim.main
slow = {"pandas", "matplotlib", "sklearn", "tensorflow_datasets", "orbax.checkpoint"}
assert not slow & set(sys.modules)
assert "config" not in absl.flags.FLAGS
jax.config.update("jax_num_cpu_devices", 3)  # which fails once a back end has started
"""
    subprocess.run([sys.executable, "-c", code], check=True)
