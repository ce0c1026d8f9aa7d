"""Digests of the source of users' Python objects.

They miss some edits and react to harmless ones, so a resume turns to them only where it cannot
compare computations. Stored runs hold them, also in the names of sweeps' folders: the digest of
an object must never change.
"""

import enum
import functools
import hashlib
import inspect
import os
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from afl_sim.base.records import to_host
from afl_sim.experiment.checkpointing.formats import is_later_field
from afl_sim.experiment.settings.config import Section

_LIBRARIES = {"afl_sim", "flax", "jax", "jaxlib", "numpy", "optax", "pandas", "scipy", "sklearn"}
_FLAX_INTERNALS = ("_pytree", "_object", "_id", "_state", "_parent_ref", "_abc")


def fingerprint(value: object) -> dict[str, str]:
    """Two digests of all that `value` can reach.

    `code` covers the user's own bytecode and the values that it refers to, so comments and
    layout do not count. `assembly` covers the library pieces around it and their arguments.
    """
    digests = {True: hashlib.sha256(), False: hashlib.sha256()}
    seen: dict[int, object] = {}
    todo, own_root, visited = [value], False, set()
    while todo:
        for own, part in _parts(todo, own_root, seen):
            digests[own].update(part if isinstance(part, bytes) else repr(part).encode())
        # Of a config or a user's module, what counts is what the code found so far names.
        names = {
            n for code in seen.values() if isinstance(code, types.CodeType) for n in code.co_names
        }
        spaces = [(key, space) for key, space in seen.items() if _is_namespace(space)]
        found = [(key, name) for key, space in spaces for name in sorted(names & _members(space))]
        todo = [getattr(seen[key], name) for key, name in found if (key, name) not in visited]
        own_root, visited = True, set(found)
    return {"code": digests[True].hexdigest()[:16], "assembly": digests[False].hexdigest()[:16]}


def _members(space: object) -> set[str]:
    return {name for name in dir(space) if not is_later_field(space, name)}


def _is_own(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES | sys.stdlib_module_names


def _is_namespace(value: object) -> bool:
    is_module = isinstance(value, types.ModuleType) and _is_own(value.__name__)
    return is_module or isinstance(value, Section)


def _parts(value: Any, own: bool, seen: dict[int, object]) -> Iterator[tuple[bool, object]]:
    if value is None or isinstance(value, int | float | complex | str | bytes | range | enum.Enum):
        yield own, repr(value)
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        array = to_host(value)
        yield own, array.tolist() if array.dtype == object else array.tobytes()
    elif isinstance(value, tuple | frozenset) or id(value) not in seen:
        seen[id(value)] = value  # kept alive, or its id could be given to another object
        own, children = _children(value, own)
        for child in children:
            yield from _parts(child, own, seen)


def _children(value: Any, own: bool) -> tuple[bool, list[Any]]:
    if isinstance(value, Section | types.ModuleType | os.PathLike):
        return own, []  # files may move
    if isinstance(value, list | tuple):
        return own, list(value)
    if isinstance(value, set | frozenset):
        return own, sorted(value, key=repr)
    if isinstance(value, Mapping):
        return own, [part for item in value.items() for part in item]
    if isinstance(value, functools.partial):
        return own, [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return own, [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod | property):
        return own, [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, types.FunctionType):
        return _function(value)
    if isinstance(value, types.CodeType):
        return True, [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, type):
        if not _is_own(value.__module__):
            return False, [value.__name__]
        wanted = ("__call__", "__init__", "__post_init__")
        members = {k: v for k, v in vars(value).items() if k in wanted or k[:2] != "__"}
        return True, [value.__bases__, _public(members)]
    if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):  # as by jax.jit
        return own, [wrapped]
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and not isinstance(value, types.SimpleNamespace):
        return own, [getattr(value, "__name__", type(value).__name__)]  # a logger, a lock, ...
    if package == "pandas" and hasattr(value, "to_numpy"):
        return own, [value.to_numpy()]
    slots = [n for n, member in vars(type(value)).items() if inspect.ismemberdescriptor(member)]
    attributes = {name: getattr(value, name, None) for name in slots if _is_own(package)}
    attributes, leaves = attributes | getattr(value, "__dict__", {}), jax.tree.leaves(value)
    attributes = {k: v for k, v in attributes.items() if not _is_unset_addition(value, k)}
    return own or _is_own(package), [type(value), _public(attributes), leaves]


def _is_unset_addition(record: object, name: str) -> bool:
    """A record of ours that has gained an optional field keeps its fingerprint."""
    if not is_later_field(record, name):
        return False
    if not getattr(getattr(record, "__dataclass_fields__", {}).get(name), "compare", True):
        return True  # it only describes the other fields
    return getattr(record, name) is getattr(type(record), name, getattr(record, name))


def _public(attributes: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(k, attributes[k]) for k in sorted(attributes) if not k.startswith(_FLAX_INTERNALS)]


def _function(function: types.FunctionType) -> tuple[bool, list[Any]]:
    cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
    bound = [[c.cell_contents for c in cells], function.__defaults__, function.__kwdefaults__]
    if not _is_own(function.__globals__.get("__name__")):
        return False, [function.__qualname__, bound]
    if "site-packages" in function.__code__.co_filename:
        return True, [function.__code__, bound]  # following its globals would not end
    names = sorted(_names(function.__code__))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    return True, [function.__code__, bound, used]


def _names(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))
