"""Losses and metrics of PyTorch's, as functions that give a value for each example in JAX."""

import contextlib
import copy
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from afl_sim.base import errors
from afl_sim.models.losses import Loss, Score, like_labels
from afl_sim.pytorch import checks, graphs
from afl_sim.pytorch.layers import Context

# Each one's function, and our loss that takes the same labels.
_KNOWN: dict[type, tuple[Any, str]] = {
    nn.CrossEntropyLoss: (functional.cross_entropy, "cross_entropy"),
    nn.NLLLoss: (functional.nll_loss, "cross_entropy"),
    nn.BCEWithLogitsLoss: (functional.binary_cross_entropy_with_logits, "binary_cross_entropy"),
    nn.BCELoss: (functional.binary_cross_entropy, "binary_cross_entropy"),
    nn.MSELoss: (functional.mse_loss, "mse"),
    nn.L1Loss: (functional.l1_loss, "mae"),
    nn.HuberLoss: (functional.huber_loss, "mse"),
    nn.SmoothL1Loss: (functional.smooth_l1_loss, "mse"),
}
_LEAST_LOG = -100  # at which BCELoss cuts off


def describe(loss: Any, ignore_label: int | None) -> Loss:
    loss = next((kind() for kind, (own, _) in _KNOWN.items() if loss in (kind, own)), loss)
    if type(loss) not in _KNOWN:
        return Loss(None, _translated("model.loss", loss) if isinstance(loss, nn.Module) else loss)
    if loss.reduction == "sum":
        raise errors.InputError('model.loss must be a mean: leave out reduction="sum".')
    if (ignored := getattr(loss, "ignore_index", -100)) not in (-100, ignore_label):
        raise errors.InputError(
            f"model.loss has an ignore_index: set model.ignore_label={ignored}."
        )
    name, weight = _KNOWN[type(loss)][1], getattr(loss, "weight", None)
    plain = copy.deepcopy(loss)
    if name == "cross_entropy":
        if (smooths := getattr(loss, "label_smoothing", 0)) and weight is not None:
            raise errors.InputError("model.loss takes a weight or label_smoothing, but not both.")
        plain.weight, plain.ignore_index = None, -100
        score = _by_class(plain) if smooths or type(loss) is nn.NLLLoss else None
        return Loss(name, score, _classes_last, None if weight is None else weight.tolist())
    if type(loss) is nn.BCELoss:
        score = None if weight is None else _by_label(nn.BCEWithLogitsLoss(weight))
        return Loss(name, score, _logits, takes_logits=False)
    is_ours = type(loss) in (nn.MSELoss, nn.L1Loss, nn.BCEWithLogitsLoss)
    return Loss(name, None if is_ours and not list(loss.buffers()) else _by_label(plain))


def _classes_last(outputs: Any) -> Any:
    """PyTorch has them on axis 1."""
    return jnp.moveaxis(outputs, 1, -1) if getattr(outputs, "ndim", 0) > 2 else outputs


def _logits(shares: jax.Array) -> jax.Array:
    def log(values: jax.Array) -> jax.Array:
        return jnp.where(values == 0, _LEAST_LOG, jnp.log(jnp.where(values == 0, 1, values)))

    return log(shares) - log(1 - shares)


def _by_class(loss: Any) -> Score:
    own = _translated("model.loss", loss)
    return lambda outputs, y: own(outputs.reshape(y.size, -1), y.ravel()).reshape(y.shape)


def _by_label(loss: Any) -> Score:
    own = _translated("model.loss", loss)

    def score(outputs: Any, y: jax.Array) -> jax.Array:
        rows = like_labels(outputs, y).reshape(len(y), -1)
        return own(rows, y.reshape(rows.shape).astype(rows.dtype))

    return score


def in_jax(setting: str, function: Any) -> Score:
    """A function does not say in which library it is written, so JAX gets the first try."""
    translated = _translated(setting, function)
    if isinstance(function, nn.Module):
        return translated

    def score(outputs: Any, y: jax.Array) -> Any:
        try:
            values = function(outputs, y)
        except Exception as error:
            if isinstance(error, jax.errors.JAXTypeError) and not graphs.passes_through_torch(
                error
            ):
                raise
            try:
                return translated(outputs, y)
            except _NotPyTorch as other:
                if graphs.passes_through_torch(error):
                    raise other from None
                raise error from None
        with contextlib.suppress(_NotPyTorch):
            return translated(outputs, y) if jnp.ndim(values) == 0 else values
        return values

    return score


class _NotPyTorch(errors.InputError):
    pass


class _Mean(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any, y: torch.Tensor) -> torch.Tensor:
        return self.function(x, y).float().mean()


def _translated(setting: str, function: Any) -> Score:
    """Each example is a batch of one, which `_program` makes sure is the same."""
    module = _Mean(function)
    arrays = {name: graphs.as_numpy(own) for name, own in module.named_buffers()}
    programs: dict[str, Any] = {}

    def score(outputs: Any, y: jax.Array) -> jax.Array:
        inputs = {"x": outputs, "y": y}
        like = jax.tree.map(lambda own: f"{own.dtype.kind}{own.shape[1:]}", inputs)
        if str(like) not in programs:
            with jax.core.eval_context():
                programs[str(like)] = _program(setting, module, arrays, inputs)
        return _for_each(programs[str(like)], arrays, inputs)

    return score


def _for_each(program: Any, arrays: dict[str, Any], inputs: dict[str, Any]) -> jax.Array:
    def of_one(own: Any) -> jax.Array:
        batch = pytree.tree_map(lambda array: array[None], own)
        return graphs.evaluate(program, arrays, batch, False, Context(None, None))[0]

    leaves, structure = pytree.tree_flatten(inputs)  # which, unlike JAX's, keeps a dict's order
    return jax.vmap(lambda own: of_one(pytree.tree_unflatten(own, structure)))(leaves)


def _program(setting: str, module: nn.Module, arrays: dict[str, Any], like: dict[str, Any]) -> Any:
    inputs = pytree.tree_map(functools.partial(_made_up, np.random.default_rng(0)), like)
    try:
        whole = module(*inputs.values())
    except Exception as error:
        shapes = pytree.tree_map(lambda own: f"{own.dtype} {list(own.shape)}", inputs)
        raise _NotPyTorch(
            f"{setting} fails on the outputs {shapes['x']} and the labels {shapes['y']}"
            f"{graphs.where(error)}: {graphs.cause(error):.200}"
        ) from error
    if whole.requires_grad:
        raise errors.InputError(
            f"{setting} reads parameters, which would not be trained through it. Let forward "
            "return what it needs of them for each example, or use client.weight_decay."
        )
    program = graphs.export(module, pytree.tree_map(lambda own: own[:1].clone(), inputs), setting)
    given = pytree.tree_map(lambda own: jnp.asarray(graphs.as_numpy(own)), inputs)
    with jax.default_matmul_precision("highest"):
        found = _for_each(program, arrays, given).mean()
    if not checks.is_close(found, whole.numpy()):
        raise errors.InputError(
            f"{setting} must be the mean of a value for each example, but a batch gives another "
            "result than its examples do. A sum, a weighted mean, or labels in another shape than "
            "the outputs can cause that."
        )
    return program


def _made_up(rng: np.random.Generator, like: Any) -> torch.Tensor:
    """Valid as logits, probabilities and amounts, or else as classes."""
    shape = (4, *like.shape[1:])
    if jnp.issubdtype(like.dtype, jnp.floating):
        return torch.from_numpy(rng.uniform(0.1, 0.9, shape).astype(np.float32))
    return (torch.arange(math.prod(shape)) % 3 % 2).reshape(shape)
