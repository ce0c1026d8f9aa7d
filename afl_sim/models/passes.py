"""One pass of a model over some examples, as a client's hooks see it."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from afl_sim.base import errors
from afl_sim.base.records import Tree, widen
from afl_sim.data.dataset import Batch
from afl_sim.models.taps import OUTPUTS, Tap
from afl_sim.models.task import Task, example_losses, example_metrics

_NAME_IT = 'name them where they are computed: `jax.ad_checkpoint.checkpoint_name({}, "{}")`'


class NotRunError(Exception):
    """A function has asked for more than the examples of a pass without a model."""


class Pass:
    """One pass of the model over some examples. Each field has a row for each of them.

    The simulation makes it, and you never construct one.

    Attributes:
        weights: by which the examples are averaged. Filler and ignored examples have 0.
    """

    def __init__(
        self, task: Task, batch: Batch, weights: Any, tap: Callable[..., Tap] | None
    ) -> None:
        self._task, self._batch, self.weights, self._tap = task, batch, weights, tap
        self._seen = tap({}) if tap else None
        self._loss: jax.Array | None = None

    @property
    def x(self) -> Any:
        """The inputs, as the model gets them."""
        return self._array("x")

    @property
    def y(self) -> Any:
        """The labels. An ignored one is given as 0."""
        y, counted = self._array("y"), self._task.counted
        return jnp.where(counted(self._batch), y, jnp.zeros_like(y)) if counted else y

    @property
    def outputs(self) -> Any:
        """The model's, such as logits. Several come as a dict."""
        if (outputs := self._result.outputs()) is None:
            advice = _NAME_IT.format("logits", OUTPUTS)
            raise errors.InputError(f"A hook needs the outputs of model.task, so {advice}.")
        return widen(outputs)

    @property
    def features(self) -> Any:
        """The input of the model's last layer."""
        if (features := self._result.features(self._task.features)[0]) is None:
            raise errors.InputError(
                "A hook needs the model's features, which cannot be found. Set model.features to "
                f"the layer that takes them, or {_NAME_IT.format('h', 'features')}."
            )
        return widen(features)

    @property
    def learnt_features(self) -> Any:
        """The same, for a term that is to move them. It is refused if training cannot do that."""
        features = self.features
        if not self._result.features(self._task.features)[1]:
            raise errors.InputError(
                "This method moves the model's features, but no trained layer makes them, so it "
                "would do nothing. Try model.name=mlp."
            )
        return features

    @property
    def loss(self) -> jax.Array:
        """In `local.batch`, what the step would minimise without this hook. Else the test loss."""
        return self._result.result[0] if self._loss is None else self._loss

    def loss_of(self, outputs: jax.Array) -> jax.Array:
        """What `loss` would be with other `outputs`, with its class weights and ignored labels."""
        if jnp.shape(outputs) != (shape := getattr(self.outputs, "shape", None)):
            raise errors.InputError(f"loss_of needs the shape {shape}, not {jnp.shape(outputs)}.")
        loss = self._tap({OUTPUTS: outputs}).result[0]  # type: ignore[misc]
        return loss if self._loss is None else loss + (self._loss - self._result.result[0])

    def per_example(self, values: jax.Array) -> jax.Array:
        """Each example's mean of `values`. Of a sequence, only the labelled positions count."""
        counted = self._task.counted and self._task.counted(self._batch)
        if counted is None or values.shape[: counted.ndim] != counted.shape:
            return values.reshape(len(values), -1).mean(axis=1)
        counted = counted.reshape(len(values), -1)
        values = values.reshape(*counted.shape, -1).mean(axis=2)
        return values.sum(axis=1, where=counted) / jnp.maximum(counted.sum(axis=1), 1)

    @property
    def _result(self) -> Tap:
        if self._seen is None:
            raise NotRunError
        return self._seen

    def _array(self, name: str) -> Any:
        if name not in self._batch:
            raise errors.InputError(
                f"A hook needs {name}, but a batch has {', '.join(self._batch)}."
            )
        return self._batch[name]


def with_loss(seen: Pass, loss: jax.Array) -> Pass:
    seen = copy.copy(seen)
    seen._loss = loss
    return seen


def in_training(
    task: Task, params: Tree, stats: Tree, frozen: Tree, batch: Batch, weights: Any, key: Any
) -> tuple[Pass, Tree]:
    """Also gives the statistics after it."""

    def function(model: Tree, batch: Batch) -> Any:
        return example_losses(task, model[0], stats, batch, key, model[1])

    seen = Pass(task, batch, weights, functools.partial(Tap, function, (params, frozen), batch))
    return seen, seen._result.result[1]


def in_evaluation(
    task: Task, params: Tree, stats: Tree, frozen: Tree, batch: Batch, weights: Any
) -> Pass:
    def function(model: Tree, batch: Batch) -> Any:
        return (example_metrics(task, model[0], stats, batch, model[1])["loss"],)

    return Pass(task, batch, weights, functools.partial(Tap, function, (params, frozen), batch))
