"""What NNX and Linen models share: a call, and the names that tell training from evaluation."""

import abc
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.data import Data
from afl_sim.data.dataset import Batch

Init = Callable[[jax.Array], tuple[Tree, Tree]]  # key -> (params, stats)
Apply = Callable[..., "Applied"]  # of (params, stats, batch, key, train)
Example = Mapping[str, tuple[Any, Any]]  # the shape and type of x, and of any further input

_IN_TRAINING = ("train", "training", "is_training", "is_train")
_IN_EVALUATION = ("deterministic", "use_running_average", "inference")
_KEYS = ("key", "rng", "rng_key", "dropout_key", "dropout_rng", "z_rng")


class UnfitInputsError(errors.InputError):
    """The model's own library fails on a batch."""


class Foreign(abc.ABC):
    """A model of another library."""

    @abc.abstractmethod
    def functions(self, example: Example) -> tuple[Init, Apply]:
        """For examples of those shapes and types."""

    @abc.abstractmethod
    def forward(self) -> Callable[..., Any]:
        """The library's own function, for its signature."""

    @abc.abstractmethod
    def outputs(self, batch: Batch) -> Any:
        """As the library itself computes them in evaluation."""

    @abc.abstractmethod
    def check(self, data: Data, has_short_batches: bool) -> None:
        """Refuses it if it would not compute on that data what the library does."""

    @abc.abstractmethod
    def in_jax(self, setting: str, score: Callable[..., Any]) -> Callable[..., Any]:
        """A loss or a metric that may be written in the library."""

    @abc.abstractmethod
    def trained(self) -> frozenset[str]:
        """The paths of the parameters that it marks for training."""

    @abc.abstractmethod
    def restored(self, arrays: Mapping[str, Any]) -> Any:
        """The library's own model, with those arrays."""


def is_torch(model: Any) -> bool:
    return is_torch_class(type(model))


def is_torch_class(kind: type) -> bool:
    """Without importing it."""
    return any(base.__module__ == "torch.nn.modules.module" for base in kind.__mro__)


class Applied(NamedTuple):
    outputs: Any
    stats: Tree
    sown_losses: Tree


def zeros(example: Example, count: int) -> dict[str, jax.Array]:
    return {
        name: jnp.zeros((count, *shape), jax.dtypes.canonicalize_dtype(dtype))
        for name, (shape, dtype) in example.items()
    }


def flags(train: bool) -> dict[str, bool]:
    return dict.fromkeys(_IN_TRAINING, train) | dict.fromkeys(_IN_EVALUATION, not train)


def parameters(module: Any) -> dict[str, inspect.Parameter]:
    """Those of `__call__` after the input."""
    return dict(list(inspect.signature(module.__call__).parameters.items())[1:])


def input_names(module: Any) -> frozenset[str]:
    """Those of a batch's arrays that it would take beside x. It never gets the labels."""
    call = module.forward() if isinstance(module, Foreign) else module.__call__
    return frozenset(list(inspect.signature(call).parameters)[1:]) - {"x", "y"}


def further_inputs(module: Any, batch: Batch) -> Batch:
    others = batch.keys() - {"x", "y"}
    return {name: batch[name] for name in sorted(others and others & input_names(module))}


def arguments(module: Any, train: bool, key: jax.Array) -> dict[str, Any]:
    """The flags and keys that `__call__` takes. An optional key is given in training only."""
    accepted = parameters(module)
    found: dict[str, Any] = {name: v for name, v in flags(train).items() if name in accepted}
    for place, name in enumerate(_KEYS, 2**20):  # clear of the numbers of a model's streams
        if name in accepted and (train or accepted[name].default is inspect.Parameter.empty):
            found[name] = jax.random.fold_in(key, place)
    return found


def refuse_stray_losses(paths: list[str]) -> None:
    """Of sown values that are not trained on."""
    if stray := [path for path in paths if re.search("loss|regulari|penalt", path, re.IGNORECASE)]:
        raise errors.InputError(
            f"model.module sows {stray[0]!r}, which would be dropped. To train on it, sow it into "
            "a collection or variable type named for losses. To drop it, call it something else."
        )
