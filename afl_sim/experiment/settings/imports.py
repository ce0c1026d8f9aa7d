"""Lets a config file import the modules beside it, as a script can."""

import dataclasses
import importlib
import os
import pathlib
import runpy
import sys
from typing import Any

_MARK = "__afl_sim_extra__"  # on a module: the arguments of the config that it is a copy for


class _ConfigFolder(str):
    """An entry of `sys.path` that was put there for a config file."""


@dataclasses.dataclass(frozen=True)
class Neighbours:
    """The modules beside a config file, as its `get_config(**arguments)` left them."""

    file: str
    arguments: dict[str, Any]
    modules: dict[str, Any]

    def install(self) -> None:
        """For imports inside functions."""
        make_neighbours_importable(self.file)
        sys.modules.update(self.modules)

    def __deepcopy__(self, memo: Any) -> "Neighbours":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_another_process, (self.file, self.arguments)


def forget_neighbours(file: str, extra: dict[str, Any]) -> None:
    """`get_config` may set their globals, so other arguments need other copies of the modules."""
    for name, module in _neighbours(file).items():
        if vars(module).get(_MARK, {}) != extra:
            del sys.modules[name]


def keep_neighbours(file: str, extra: dict[str, Any], arguments: dict[str, Any]) -> Neighbours:
    modules = _neighbours(file)
    for module in modules.values():
        vars(module)[_MARK] = extra
    return Neighbours(file, arguments, modules)


def _in_another_process(file: str, arguments: dict[str, Any]) -> None:
    make_neighbours_importable(file)
    if arguments:
        runpy.run_path(file, run_name="afl_sim_config")["get_config"](**arguments)


def _neighbours(file: str) -> dict[str, Any]:
    """Those in its folder, or in the working one, from which the command imports too."""
    folders = os.path.dirname(file), os.getcwd()
    tops = {entry.partition(".")[0] for folder in folders for entry in os.listdir(folder)}
    return {
        name: module
        for name, module in list(sys.modules.items())
        if (top := name.partition(".")[0]) in tops
        and top != "afl_sim"
        and _found_in(top, module).intersection(folders)
    }


def make_neighbours_importable(file: str) -> None:
    """The folder stays on the path, since a function may import in its body, long after.

    It comes last, so that a config named `random.py` hides no library. But it precedes other
    configs' folders, and their modules of the same names are forgotten: two studies may each
    have a `parts.py`.
    """
    folder = os.path.dirname(file)
    others = [entry for entry in sys.path if isinstance(entry, _ConfigFolder) and entry != folder]
    ordinary = [entry for entry in sys.path if not isinstance(entry, _ConfigFolder)]
    sys.path[:] = [*ordinary, _ConfigFolder(folder), *others]
    importlib.invalidate_caches()
    if not others:
        return
    namesakes = {entry.name.removesuffix(".py") for entry in pathlib.Path(folder).glob("*")}
    for name, module in list(sys.modules.items()):
        if (top := name.partition(".")[0]) in namesakes and _found_in(top, module) & set(others):
            del sys.modules[name]


def _found_in(top: str, module: object) -> set[str]:
    """The folders that may be the entry of the path from which a module was imported."""
    file = pathlib.Path(getattr(module, "__dict__", {}).get("__file__") or "")
    return {str(part.parent) for part in (file, *file.parents) if part.stem == top}
