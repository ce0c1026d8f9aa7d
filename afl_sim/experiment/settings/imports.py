"""Lets a config file import the modules beside it, as a script can."""

import importlib
import os
import pathlib
import sys


class _ConfigFolder(str):
    """An entry of `sys.path` that was put there for a config file."""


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
    for name, module in list(sys.modules.items()) if others else ():
        top = name.partition(".")[0]
        if _found_in(top, module) & set(others) and _has_module(folder, top):
            del sys.modules[name]


def _found_in(top: str, module: object) -> set[str]:
    """The folders that may be the entry of the path from which a module was imported."""
    file = pathlib.Path(getattr(module, "__dict__", {}).get("__file__") or "")
    return {str(part.parent) for part in (file, *file.parents) if part.stem == top}


def _has_module(folder: str, name: str) -> bool:
    return any(pathlib.Path(folder, entry).exists() for entry in (name, f"{name}.py"))
