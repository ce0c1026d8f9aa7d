"""A digest of what a traced function computes, whatever its Python looks like.

Each value is named by a digest of the operation that gives it and of that operation's inputs. So
names, the order of independent lines, helper functions and unused values make no difference.
"""

import contextlib
import hashlib
import inspect
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from afl_sim.base.records import is_key, to_host

# These only call another jaxpr. Gradients are traced already, so their custom rules are too.
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_COMMUTATIVE = {"add", "add_any", "mul", "max", "min", "and", "or", "xor", "eq", "ne"}


def digest(traced: Any) -> str:
    """Of a `jax.stages.Traced`. Arguments and results are known by their paths."""
    inputs = [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(traced.args_info)]
    names = [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(traced.out_info)]
    return digest_of(sorted(zip(names, _outputs(traced.jaxpr, inputs), strict=True)))


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def digest_array(value: Any) -> str:
    array = to_host(value)
    return digest_of(str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest())


def _outputs(jaxpr: Any, inputs: Sequence[str]) -> list[str]:
    """The names of the results, followed by those of any mutable arguments after the call."""
    names = dict(zip(jaxpr.constvars, map(digest_array, getattr(jaxpr, "consts", ())), strict=True))
    names |= zip(jaxpr.invars, inputs, strict=True)

    def name(atom: Any) -> str:
        return _digest_literal(atom) if isinstance(atom, core.Literal) else names[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, [name(atom) for atom in equation.invars])
        # An operation on a `jax.Ref` also counts as giving it a new value.
        changed = [*equation.outvars, *filter(_is_mutable, equation.invars)]
        names |= zip(changed, results, strict=True)
    return [name(atom) for atom in [*jaxpr.outvars, *filter(_is_mutable, jaxpr.invars)]]


def _apply(equation: Any, inputs: list[str]) -> list[str]:
    primitive, params = equation.primitive.name, equation.params
    if primitive in _CALLS:
        return _outputs(params.get("jaxpr") or params["call_jaxpr"], inputs)
    types = [atom.aval.str_short() for atom in (*equation.invars, *equation.outvars)]
    if primitive in ("convert_element_type", "copy") and types[0] == types[-1]:
        return inputs
    inputs = sorted(inputs) if primitive in _COMMUTATIVE else inputs
    settings = [(key, _setting(key, params[key])) for key in sorted(params)]
    operation = digest_of(primitive, settings, inputs, types[len(inputs) :])
    count = len(equation.outvars) + sum(map(_is_mutable, equation.invars))
    return [f"{operation}.{place}" for place in range(count)]


def _setting(key: str, value: Any) -> object:
    if hasattr(value, "eqns"):
        return _outputs(value, [f"argument {place}" for place in range(len(value.invars))])
    if isinstance(value, tuple | list):
        return [_setting(key, item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, np.ndarray | jax.Array):
        return digest_array(value)
    if key == "callback":  # Python that JAX cannot see into
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(getattr(value, "callback_func", value))
    return None if callable(value) else re.sub(r" at 0x\w+", "", repr(value))


def _is_mutable(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _digest_literal(atom: Any) -> str:
    return digest_array(atom.val if is_key(atom.aval) else np.asarray(atom.val, atom.aval.dtype))
