"""Losses and metrics: functions `(outputs, y) -> a value for each label`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from afl_sim.base import errors, records
from afl_sim.data.dataset import Batch
from afl_sim.models.task import REAL

Score = Callable[[Any, jax.Array], jax.Array]


def cross_entropy(logits: Any, y: jax.Array) -> jax.Array:
    """Of integer labels. A single output is the logit of class 1."""
    logits, labels = _as_classes(logits, y)
    if logits.shape == labels.shape:
        return binary_cross_entropy(logits, labels).reshape(y.shape)
    classes = logits.shape[-1]
    losses = optax.safe_softmax_cross_entropy(logits, jax.nn.one_hot(labels, classes))
    # A label that the model has no output for must not pass for a loss of 0.
    return jnp.where((labels >= 0) & (labels < classes), losses, jnp.nan).reshape(y.shape)


def accuracy(logits: Any, y: jax.Array) -> jax.Array:
    logits, labels = _as_classes(logits, y)
    predicted = logits > 0 if logits.shape == labels.shape else logits.argmax(axis=-1)
    return (predicted == labels).reshape(y.shape)


def binary_cross_entropy(logits: Any, y: jax.Array) -> jax.Array:
    """Each label is 0 or 1, or a probability, and has an output of its own."""
    logits = like_labels(logits, y)
    losses = optax.sigmoid_binary_cross_entropy(logits, y.astype(logits.dtype))
    return jnp.where((y >= 0) & (y <= 1), losses, jnp.nan)


def binary_accuracy(logits: Any, y: jax.Array) -> jax.Array:
    return (like_labels(logits, y) > 0) == (y > 0.5)


def squared_error(outputs: Any, y: jax.Array) -> jax.Array:
    return (like_labels(outputs, y) - y) ** 2


def absolute_error(outputs: Any, y: jax.Array) -> jax.Array:
    return jnp.abs(like_labels(outputs, y) - y)


# Each loss that has a name, with the metrics that come with it.
NAMED: dict[str, dict[str, Score]] = {
    "cross_entropy": {"loss": cross_entropy, "accuracy": accuracy},
    "binary_cross_entropy": {"loss": binary_cross_entropy, "accuracy": binary_accuracy},
    "mse": {"loss": squared_error, "mae": absolute_error},
    "mae": {"loss": absolute_error, "mse": squared_error},
}
LOSS = errors.one_of(NAMED) | errors.FUNCTION


class Loss(NamedTuple):
    """What any value of `model.loss` comes to."""

    name: str | None  # of the loss whose labels and metrics it shares
    score: Score | None = None  # in place of that one's own
    adapt: Callable[[Any], Any] | None = None  # the model's outputs as that one takes them
    class_weight: Sequence[float] | None = None  # which a batch's mean divides by, as in PyTorch
    takes_logits: bool = True


def describe(loss: Any, ignore_label: int | None = None) -> Loss:
    if not callable(loss):
        return Loss(loss or "cross_entropy")
    if "torch" not in sys.modules:
        return Loss(None, loss)
    from afl_sim.pytorch import losses

    return losses.describe(loss, ignore_label)


def as_named(loss: Any, ignore_label: int | None) -> Any:
    """The name of the loss that takes the same labels, if there is one."""
    return loss and (describe(loss, ignore_label).name or loss)


def weighted(score: Score, class_weight: Sequence[float]) -> Score:
    return lambda outputs, y: score(outputs, y) * jnp.array(class_weight)[y.astype(jnp.int32)]


def as_weighted_mean(
    values: jax.Array, class_weight: Sequence[float], batch: Batch, ignored: int | None
) -> jax.Array:
    """Their mean over the batch is then the sum of w * loss over the sum of w."""
    y = batch["y"].astype(jnp.int32)
    if y.size != len(y):
        raise errors.InputError("A weight in model.loss needs one class for each example.")
    y, real = y.ravel(), batch.get(REAL, True)
    weights = jnp.array(class_weight)[y]
    mean = weights.mean(where=real & (jnp.ones(len(y), bool) if ignored is None else y != ignored))
    return values.ravel() * weights / jnp.where(mean > 0, mean, 1)


def in_units(outputs: Any, mean: Any, deviation: Any) -> jax.Array:
    """The outputs of a model that learns standardised labels, as labels."""
    flat = _one_array(outputs).reshape(len(outputs), -1)
    if np.size(mean) not in (1, flat.shape[1]):
        raise errors.InputError(
            f"This loss needs one output for each of the {np.size(mean)} labels, but the outputs "
            f"have the shape {outputs.shape}."
        )
    return (flat * np.array(deviation) + np.array(mean)).reshape(outputs.shape)


def standardized(score: Score, mean: Any, deviation: Any) -> Score:
    """It has the value of `score`, and the gradient that it would have on standardised labels."""

    def scaled(outputs: Any, y: jax.Array) -> jax.Array:
        value = score(in_units(outputs, mean, deviation), y)
        inner = score(outputs, (y - np.array(mean)) / np.array(deviation))
        return jax.lax.stop_gradient(value) + (inner - jax.lax.stop_gradient(inner))

    return scaled


def logits_of_set(outputs: Any, y: jax.Array, several_labels: bool) -> jax.Array:
    if y.ndim > 1 + several_labels:
        raise errors.InputError("auc, f1 and balanced_accuracy need one class for each example.")
    return _one_array(outputs)


def ignoring(name: str, score: Score, label: float) -> Score:
    """Each example's mean over the positions that have another label, or 0 if there are none."""

    def counted_mean(outputs: Any, y: jax.Array) -> jax.Array:
        counted = counts(y, label)
        values = score(outputs, jnp.where(counted, y, jnp.zeros_like(y)))
        if jnp.shape(values)[: y.ndim] != y.shape:
            raise errors.InputError(
                f"With ignore_label, the {name} must give a value for each label, in the shape "
                f"{y.shape}, but gives {jnp.shape(values)}. Leave out the mean."
            )
        values = jnp.reshape(values, (*y.shape, -1)).mean(axis=-1)
        total = jnp.where(counted, values, 0).reshape(len(y), -1).sum(axis=1)
        return total / jnp.maximum(counted.reshape(len(y), -1).sum(axis=1), 1)

    return counted_mean


def counts(y: jax.Array, ignored: float) -> jax.Array:
    """Whether each label counts. Bytes are widened first, or -100 would pass for 156."""
    return y.astype(jnp.promote_types(y.dtype, jnp.int32)) != ignored


def _as_classes(outputs: Any, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Logits with one axis more than the labels, or in their shape if there is one for each."""
    logits = _one_array(outputs)
    if jnp.issubdtype(y.dtype, jnp.integer) or y.dtype == bool:
        for labels in (y, y[..., 0]) if y.ndim > 1 and y.shape[-1] == 1 else (y,):
            if logits.shape == (*labels.shape, 1) or logits.shape == labels.shape == y.shape[:1]:
                return logits.reshape(labels.shape), labels
            if logits.shape[:-1] == labels.shape:
                return logits, labels.astype(jnp.int32)
    raise errors.InputError(
        f"Classification needs an integer label for each row of logits, but the labels are "
        f"{y.dtype} {y.shape} and the logits {logits.shape}. Is another loss meant, such as mse, "
        "or binary_cross_entropy for several labels?"
    )


def like_labels(outputs: Any, y: jax.Array) -> jax.Array:
    outputs = _one_array(outputs)
    if [n for n in outputs.shape if n != 1] != [n for n in y.shape if n != 1]:
        raise errors.InputError(
            f"This loss needs one output for each label, but the outputs have the shape "
            f"{outputs.shape} and the labels {y.shape}."
        )
    return outputs.reshape(y.shape)


def _one_array(outputs: Any) -> jax.Array:
    if not isinstance(outputs, jax.Array):
        raise errors.InputError(
            f"The model returns a {type(outputs).__name__}, not one array. Give a loss and "
            "metrics of your own, which take (outputs, y)."
        )
    return records.widen(outputs)
