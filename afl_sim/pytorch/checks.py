"""Compares a graph with PyTorch's own outputs and gradients, so that a wrong one never trains."""

import copy
import pickle
import random
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from afl_sim.base import errors
from afl_sim.pytorch.graphs import as_numpy
from afl_sim.pytorch.layers import FIXED

_TOLERANCE = 2e-3  # of an array's norm
_GRADIENT_TOLERANCE = 2e-2  # rounding may tip a ReLU or a maximum
_KINDS = {"bernoulli": "bernoulli", "rand": "uniform", "randn": "normal"}


class _FixedDraws(TorchDispatchMode):
    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, result = function.overloadpacket.__name__, function(*args, **(kwargs or {}))
        if name == "native_dropout" and args[2]:
            return args[0] / (1 - args[1]), torch.ones_like(result[1])
        kind = _KINDS.get(name.removesuffix("_").removesuffix("_like"))
        return result.fill_(FIXED[kind]) if kind else result


def compare(
    module: torch.nn.Module, x: torch.Tensor, arrays: dict[str, Any], ours: Callable[[Any], Any]
) -> None:
    """`ours` takes the module's `arrays`, and gives the outputs and the buffers that change.

    Parameters that are all alike, such as a new adapter's zeros, are moved first, as they would
    hide a fault. In training, the gradients are compared too.
    """
    rng, module = np.random.default_rng(0), copy.deepcopy(module)
    trained = {name: own for name, own in module.named_parameters() if own.requires_grad}
    for own in (own for own in trained.values() if own.numel() and own.min() == own.max()):
        own.data += torch.from_numpy(rng.normal(0, 0.02, own.shape).astype(np.float32))
    params, before = {name: as_numpy(own) for name, own in trained.items()}, _other_randomness()
    with _FixedDraws():
        outputs = torch.utils._pytree.tree_leaves(module(x.clone()))
    if _other_randomness() != before:
        raise errors.InputError(
            "model.module draws from NumPy or `random`. Use torch.rand instead."
        )
    outputs = [own for own in outputs if own is not None]
    weights = [rng.standard_normal(own.shape, np.float32) for own in outputs]

    def weighted(params: Any, arrays: Any, weights: Any) -> Any:
        found, changed = ours(arrays | params)
        leaves = [own for own in torch.utils._pytree.tree_leaves(found) if own is not None]
        return sum((a * b).sum() for a, b in zip(leaves, weights, strict=True)), (leaves, changed)

    function = jax.value_and_grad(weighted, has_aux=True) if module.training else weighted
    result = jax.jit(function)(params, arrays, weights)
    (_, (found, changed)), gradients = result if module.training else (result, dict[str, Any]())
    for own, expected in zip(found, outputs, strict=True):
        _require("outputs", own, as_numpy(expected), _TOLERANCE)
    for name, own in changed.items():
        _require(f"buffer {name!r}", own, as_numpy(module.get_buffer(name)), _TOLERANCE)
    total: Any = sum((a * torch.from_numpy(b)).sum() for a, b in zip(outputs, weights, strict=True))
    if gradients and total.requires_grad:
        total.backward()
        theirs = {
            k: 0 * params[k] if v.grad is None else as_numpy(v.grad) for k, v in trained.items()
        }
        # Some gradients are 0 but for rounding, as that of a bias before a norm.
        floor = 1e-4 * max(map(np.linalg.norm, theirs.values()))
        for name in reversed(theirs):  # the fault lies just after the last one that differs
            _require(
                f"gradient for {name!r}", gradients[name], theirs[name], _GRADIENT_TOLERANCE, floor
            )


def _require(
    what: str, found: Any, expected: np.ndarray, tolerance: float, floor: Any = 1e-6
) -> None:
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    if not np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected) + floor:
        raise errors.InputError(
            f"In JAX, model.module's {what} would differ from PyTorch's. A custom "
            "autograd.Function, a hook or `.data` in a later layer can cause that."
        )


def _other_randomness() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())
