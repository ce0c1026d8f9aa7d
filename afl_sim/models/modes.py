"""What NNX and Linen models share: a call, and the names that tell training from evaluation."""

import abc
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from afl_sim.base import errors
from afl_sim.base.records import Tree

Init = Callable[[jax.Array], tuple[Tree, Tree]]  # key -> (params, stats)
# (params, stats, x, key, train, real=None) -> Applied. `real` is false for a batch's filler.
Apply = Callable[..., "Applied"]

_IN_TRAINING = ("train", "training", "is_training", "is_train")
_IN_EVALUATION = ("deterministic", "use_running_average", "inference")
_KEYS = ("key", "rng", "rng_key", "dropout_key", "dropout_rng", "z_rng")


class Foreign(abc.ABC):
    """A model of another library."""

    @abc.abstractmethod
    def functions(self, shape: tuple[int, ...], dtype: Any) -> tuple["Init", "Apply"]:
        """For examples of that shape and type."""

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
    return any(own.__module__ == "torch.nn.modules.module" for own in kind.__mro__)


class Applied(NamedTuple):
    outputs: Any
    stats: Tree
    sown_losses: Tree


def with_mask(real: jax.Array, x: jax.Array, options: dict[str, Any]) -> dict[str, Any]:
    """A BatchNorm's keyword arguments, with the filler of a short batch left out."""
    if len(x) % len(real):
        return options
    mask = real.repeat(len(x) // len(real)).reshape(-1, *[1] * (x.ndim - 1))
    if options.get("mask") is not None:
        mask &= options["mask"].astype(bool)
    return options | {"mask": mask}


def flags(train: bool) -> dict[str, bool]:
    return dict.fromkeys(_IN_TRAINING, train) | dict.fromkeys(_IN_EVALUATION, not train)


def parameters(module: Any) -> dict[str, inspect.Parameter]:
    """Those of `__call__` after the input."""
    return dict(list(inspect.signature(module.__call__).parameters.items())[1:])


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
