"""Tasks from Flax models, NNX or Linen."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from afl_sim.base import errors
from afl_sim.base.records import Tree, is_key
from afl_sim.data.dataset import Batch
from afl_sim.models.task import Task

Score = Callable[[Any, jax.Array], jax.Array]  # (outputs, y) -> a value for each example
_Init = Callable[[jax.Array], tuple[Tree, Tree]]
_Apply = Callable[[Tree, Tree, jax.Array, jax.Array, bool], tuple[Any, Tree]]


def flax_task(
    model: Any,
    input_shape: tuple[int, ...] | None = None,
    *,
    loss: Score | None = None,
    metrics: Mapping[str, Score] | None = None,
    input_dtype: Any = "float32",
) -> Task:
    """The task of predicting a batch's `y` from its `x`. By default, classification.

    Dropout and BatchNorm are switched between training and evaluation: through NNX's `train()`
    and `eval()`, and through an argument of `__call__` named `train`, `training`, `is_training`
    or `deterministic`.

    Args:
        model: a function `rngs -> nnx.Module`, which the simulation's seed initialises; an NNX
            module, whose weights are version 0; or a Linen module.
        input_shape: of one example. Only Linen needs it, and `input_dtype`.
        loss: `(outputs, y) -> losses`. By default the cross-entropy of integer labels.
        metrics: more such functions by name. With the default loss, `accuracy` is one of them.

    Example:
        >>> task = flax_task(lambda rngs: nnx.Linear(64, 10, rngs=rngs))
    """
    if isinstance(model, nnx.Module) or not hasattr(model, "init_with_output"):
        init, apply = _nnx(model)
    elif input_shape is None:
        raise errors.ArgumentError("input_shape", "is needed to initialise a Linen module.")
    else:
        init, apply = _linen(model, (1, *input_shape), input_dtype)
    defaults = {"loss": loss} if loss else {"loss": _cross_entropy, "accuracy": _accuracy}
    scores: dict[str, Score] = {**defaults, **(metrics or {})}

    def losses(params: Tree, stats: Tree, batch: Batch, key: jax.Array) -> tuple[jax.Array, Tree]:
        outputs, stats = apply(params, stats, batch["x"], key, True)
        return defaults["loss"](outputs, batch["y"]), stats

    def evaluate(params: Tree, stats: Tree, batch: Batch) -> dict[str, jax.Array]:
        outputs, _ = apply(params, stats, batch["x"], jax.random.key(0), False)
        return {name: score(outputs, batch["y"]) for name, score in scores.items()}

    return Task(init, losses, evaluate, has_stats=True)


def _cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    if logits.shape[:-1] != y.shape or not jnp.issubdtype(y.dtype, jnp.integer):
        raise errors.InputError(
            f"Classification needs an integer label for each row of logits, but the labels are "
            f"{y.dtype} {y.shape} and the logits {logits.shape}. Is another loss meant?"
        )
    classes = logits.shape[-1]
    losses = optax.safe_softmax_cross_entropy(logits, jax.nn.one_hot(y, classes))
    # A label that the model has no output for must not pass for a loss of 0.
    return jnp.where((y >= 0) & (y < classes), losses, jnp.nan)


def _accuracy(logits: jax.Array, y: jax.Array) -> jax.Array:
    return logits.argmax(axis=-1) == y


def _nnx(model: Any) -> tuple[_Init, _Apply]:
    given = isinstance(model, nnx.Module)
    abstract = nnx.clone(model) if given else nnx.eval_shape(lambda: model(nnx.Rngs(0)))
    graph, (_, streams, _) = nnx.graphdef(abstract), _parts(abstract)

    def init(key: jax.Array) -> tuple[Tree, Tree]:
        params, _, stats = _parts(abstract if given else model(nnx.Rngs(key)))
        return params, stats

    def apply(params: Tree, stats: Tree, x: jax.Array, key: jax.Array, train: bool) -> Any:
        module = nnx.merge(graph, params, _reseed(streams, key), stats)
        (module.train if train else module.eval)()
        return module(x, **_mode_arguments(module, train)), _parts(module)[2]

    return init, apply


def _parts(module: nnx.Module) -> list[Tree]:
    """Parameters, random streams and all lasting other state, as pure dicts."""
    kinds: Any = nnx.Param, nnx.RngState, nnx.Not(nnx.Intermediate)
    return [nnx.to_pure_dict(part) for part in nnx.state(module, *kinds)]


def _reseed(streams: Tree, key: jax.Array) -> Tree:
    """Fresh keys and zero counts, so that dropout depends on the job and on nothing else."""
    leaves, structure = jax.tree.flatten(streams)
    fresh = [
        jax.random.split(jax.random.fold_in(key, index), leaf.shape)
        if is_key(leaf)
        else jnp.zeros(leaf.shape, leaf.dtype)
        for index, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, fresh)


def _linen(model: Any, shape: tuple[int, ...], dtype: Any) -> tuple[_Init, _Apply]:
    def init(key: jax.Array) -> tuple[Tree, Tree]:
        stats = dict(model.init(key, jnp.zeros(shape, dtype), **_mode_arguments(model, False)))
        return stats.pop("params"), stats

    def apply(params: Tree, stats: Tree, x: jax.Array, key: jax.Array, train: bool) -> Any:
        # Linen draws every stream that it is not given from `params`.
        variables, mode = {"params": params, **stats}, _mode_arguments(model, train)
        return model.apply(variables, x, rngs={"params": key}, mutable=list(stats), **mode)

    return init, apply


def _mode_arguments(module: Any, train: bool) -> dict[str, bool]:
    modes = {"train": train, "training": train, "is_training": train, "deterministic": not train}
    accepted = inspect.signature(module.__call__).parameters
    return {name: value for name, value in modes.items() if name in accepted}
