"""From a config and its data to a task: the model's inputs, its outputs, and its loss."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from afl_sim.base import errors
from afl_sim.base.cells import TRUTH
from afl_sim.base.tracing import traced
from afl_sim.data import Dataset
from afl_sim.data.dataset import MAX_CLASSES, Notes
from afl_sim.data.mapped import Mapped
from afl_sim.data.text import PADDING_LABEL
from afl_sim.experiment.settings import modules, targets
from afl_sim.experiment.settings.config import Config, values
from afl_sim.experiment.settings.datasets import pretrained_source, require_classes, text_column
from afl_sim.experiment.settings.inputs import find_ids
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.settings.sections import ModelConfig
from afl_sim.models import causality, ends, flax_tasks, losses, modes, summaries
from afl_sim.models.task import Task

_REGRESSION = ("mse", "mae")
_MANY = 50  # classes
Signature = dict[str, Any]  # all that a task has taken from its data, as JSON can hold it


class Made(NamedTuple):
    dataset: Dataset  # in the types that the task needs
    task: Task
    ids: np.ndarray  # which columns of `x` hold ids
    signature: Signature


def make(config: Config, dataset: Dataset, notes: Notes, reuse: Reuse) -> Made:
    inputs = values(config.model)
    inputs += modules.torch_seed(config), dataset, config.eval_per_class, config.data.standardize
    inputs += config.data.standardize_labels, config.privacy.clip is None, config.data.channel_axis
    with listing_features(dataset):
        return reuse.stage("task", inputs, functools.partial(_make, config, dataset), notes)


@contextlib.contextmanager
def listing_features(dataset: Dataset) -> Iterator[None]:
    try:
        yield
    except modes.UnfitInputsError as error:
        if not (names := dataset.feature_names):
            raise
        listed = f"The table gives {len(names):,} features: {', '.join(names):.300}."
        raise errors.InputError(f"{str(error).rstrip('.')}. {listed}") from error


def _make(config: Config, dataset: Dataset, notes: Notes) -> Made:
    kind = "text" if text_column(dataset) else "window" if config.data.window else None
    facts: Signature = {"kind": kind, "has_channels": config.data.channel_axis is not None}
    if config.model.name == "transformers" and pretrained_source(config.model):
        facts |= _for_transformers(dataset, kind)
    model, given_loss = _for_tokens(modules.chosen(config, facts), dataset), config.model.loss
    model = dataclasses.replace(model, loss=losses.as_named(given_loss, model.ignore_label))
    described = losses.describe(given_loss, model.ignore_label)
    dataset = dataset if model.task else _without_unused(model, dataset, notes)
    in_file = [k for col in (dataset.encoding or {}).get("columns", ()) for k in col["features"]]
    if config.model.module and in_file != (dataset.feature_names or []):
        notes.add("The model gets the features in the order of their names, and not the file's.")
    if model.loss in _REGRESSION:
        dataset = _as_amounts(dataset)
    if config.eval_per_class:
        require_classes(dataset, "eval_per_class")
    ids = np.full(dataset.train["x"].shape[-1], dataset.is_text or kind == "text")
    if (model.task or model.module) and not ids.all():
        stand_in = functools.partial(_stand_in, model, dataset)
        ids = find_ids(stand_in, dataset.train, config.data.standardize)
    if (takes_ids := bool(ids.all())) and _is_whole(dataset, "x"):
        dataset = _cast(dataset, "x", np.int32)
    if model.task:
        return Made(dataset, from_signature(config, {}), ids, {})
    x, loss = dataset.train["x"], model.loss
    integers = x.dtype.kind == "i" and (takes_ids or not config.data.standardize)
    dtype = "int32" if integers else "float32"
    outputs = model.outputs or _count_outputs(model, dataset, dtype, takes_ids)
    if outputs > MAX_CLASSES and not (model.outputs or dataset.is_text):
        raise errors.InputError(
            f"The labels need {outputs:,} outputs, and the limit is {MAX_CLASSES:,} classes. "
            "Number the classes from 0 or, for amounts, set model.loss=mse."
        )
    if loss is None and _has_several_labels(model, dataset, outputs, dtype):
        loss = "binary_cross_entropy"
        notes.add("Each label is 0 or 1, with an output of its own: the loss is binary.")
    elif loss in (None, "cross_entropy"):
        axis = 0 if described.adapt else -1  # PyTorch's losses take the classes first
        facts["classes_among_outputs"] = _check_classes(model, dataset, outputs, dtype, axis, notes)
        dataset = _cast(dataset, "y", np.int32) if dataset.train["y"].dtype.kind == "f" else dataset
    if loss == "binary_cross_entropy" and not all(0 <= v <= 1 for v in _range(model, dataset)):
        raise errors.InputError("model.loss=binary_cross_entropy needs labels from 0 to 1.")
    scales = config.data.standardize_labels
    is_plain = not described.score  # Huber's has a unit
    if scales is None and loss in _REGRESSION and is_plain and config.data.standardize:
        scales = ends.is_unbounded(_trace(model, dataset, outputs, dtype).jaxpr)
    names = {name.lower() for name in dataset.class_names or ()}
    signature = {
        **facts,
        "shape": x.shape[1:],
        "dtype": dtype,
        "further": _further(dataset),
        "outputs": outputs,
        "loss": "own" if callable(loss) else loss,
        "ignore_label": model.ignore_label,
        "label_scale": targets.label_scale(config, dataset, notes) if scales else None,
        "class_weight": targets.class_weight(config, dataset, notes),
    }
    task = _flax_task(dataclasses.replace(model, loss=given_loss), signature)
    if dataset.is_text and (config.model.module or config.model.name == "transformers"):
        causality.require(modules.sized(model, x.shape[1:], outputs), dataset.train)
    if "f1" in (task.summaries or {}) and any(k[:1].isalpha() for k in names - TRUTH.keys()):
        notes.add("No class is the positive one by its name, so f1 is the mean over the classes.")
        task = task.replace(summaries={**(task.summaries or {}), "f1": summaries.macro_f1})
    return Made(dataset, task, ids, signature)


def from_signature(config: Config, signature: Signature) -> Task:
    """The task that `make` made, without its data."""
    if not (model := config.model).task:
        return _flax_task(modules.chosen(config, signature), signature)
    if model.trainable is not None and not flax_tasks.are_substrings(model.trainable):
        raise errors.InputError("With model.task, model.trainable takes substrings only.")
    return model.task if model.trainable is None else model.task.replace(trainable=model.trainable)


def _flax_task(model: ModelConfig, signature: Signature) -> Task:
    shape = tuple(signature["shape"])
    task = flax_tasks.flax_task(
        modules.sized(model, shape, signature["outputs"]),
        shape,
        loss=model.loss or signature["loss"],
        metrics=model.metrics,
        input_dtype=signature["dtype"],
        further_inputs=signature.get("further"),
        trainable=model.trainable,
        features=model.features,
        **{name: signature[name] for name in ("ignore_label", "label_scale", "class_weight")},
    )
    if modules.makes_narrow_torch(model):
        task = task.replace(narrow=lambda x: _flax_task(modules.narrow_torch(model, x), signature))
    # Jitted, so that the cells of a sweep trace the model once.
    return task.replace(loss=jax.jit(task.loss), metrics=task.metrics and jax.jit(task.metrics))


def _for_transformers(dataset: Dataset, kind: str | None) -> Signature:
    x = dataset.train["x"]
    if dataset.is_text:
        return {"purpose": "tokens", "classes": []}
    if not dataset.class_names or not (kind == "text" or (x.ndim == 4 and x.dtype == np.uint8)):
        raise errors.InputError(
            "model.name=transformers needs data.text_column, or images of bytes with a class each."
        )
    return {"purpose": kind or "images", "classes": list(dataset.class_names), "own_head": True}


def _further(dataset: Dataset) -> dict[str, Any]:
    arrays = {name: array for name, array in dataset.train.items() if name not in ("x", "y")}
    return {name: (array.shape[1:], array.dtype.name) for name, array in arrays.items()}


def _without_unused(model: ModelConfig, dataset: Dataset, notes: Notes) -> Dataset:
    if not (further := _further(dataset).keys()):
        return dataset
    module = modules.sized(model, dataset.train["x"].shape[1:], model.outputs or 2)
    names = flax_tasks.input_names(module) if model.module else frozenset()
    if used := sorted(further & names):
        notes.add(f"The model also takes {', '.join(used)}, without any scaling.")
    if unused := sorted(further - names):
        notes.warn(
            f"The arrays {', '.join(unused)} are not used: only a model.task can see them, or a "
            "model.module with arguments of their names."
        )
    splits = dataset.train, dataset.test
    train, test = ({k: v for k, v in split.items() if k not in unused} for split in splits)
    return dataclasses.replace(dataset, train=train, test=test)


def _for_tokens(model: ModelConfig, dataset: Dataset) -> ModelConfig:
    if not dataset.is_text or model.task:
        return model
    if not model.module:
        raise errors.InputError("Text needs model.name=lstm, transformer or gpt2, or your own.")
    if model.ignore_label not in (None, PADDING_LABEL):
        raise errors.InputError(f"With text, model.ignore_label must stay {PADDING_LABEL}.")
    outputs = model.outputs or len(dataset.vocabulary or ()) or None
    return dataclasses.replace(model, ignore_label=PADDING_LABEL, outputs=outputs)


def _count_outputs(model: ModelConfig, dataset: Dataset, dtype: Any, takes_ids: bool) -> int:
    y = dataset.train["y"]
    width, classifies = int(np.prod(y.shape[1:])), model.loss in (None, "cross_entropy")
    if model.loss in (*_REGRESSION, "binary_cross_entropy"):
        return width
    if dataset.class_names and (model.ignore_label is None or not classifies):
        are_numbers = all(map(str.isdecimal, dataset.class_names))
        if not classifies and are_numbers and not isinstance(model.module, modules.BUILT):
            raise errors.InputError(
                "With model.loss, labels that are whole numbers may be classes or amounts. Set "
                f"model.outputs: {len(dataset.class_names):,} for classes, or 1 for regression."
            )
        return len(dataset.class_names)
    if not _are_classes(model, dataset) or not (classifies or takes_ids):
        return width
    classes = max(2, int(_range(model, dataset)[1]) + 1)
    if takes_ids and y.shape == dataset.train["x"].shape:
        classes = max(classes, *(int(s["x"].max()) + 1 for s in (dataset.train, dataset.test)))
    for_each_label = _output_shape(model, dataset, classes, dtype) == (*y.shape[1:], classes)
    return classes if for_each_label else width


def _has_several_labels(model: ModelConfig, dataset: Dataset, outputs: int, dtype: Any) -> bool:
    y = dataset.train["y"]
    if y.ndim == 1 or not _are_classes(model, dataset) or _range(model, dataset)[1] > 1:
        return False
    return _output_shape(model, dataset, outputs, dtype) == y.shape[1:]


def _check_classes(
    model: ModelConfig, dataset: Dataset, outputs: int, dtype: Any, axis: int, notes: Notes
) -> int | None:
    """Gives their number, if the model has more outputs."""
    if not _are_classes(model, dataset):
        advice = "For regression, set model.loss=mse. For padding, set model.ignore_label."
        require_classes(dataset, "The default loss", advice)
    numbers = [int(name) for name in dataset.class_names or () if name.isdecimal()]
    if model.loss is None and len(numbers) > _MANY and np.ptp(numbers) > 2 * len(numbers):
        raise errors.InputError(
            f"The labels are {len(numbers):,} scattered numbers, up to {max(numbers):,}. Set "
            "model.loss=mse if they are amounts, or cross_entropy if they are classes."
        )
    classes = int(_range(model, dataset)[1]) + 1
    shape = _output_shape(model, dataset, outputs, dtype) if model.module else (outputs,)
    if shape is not None and max(2, shape[axis] if shape else 0) < classes:
        what = "model.outputs" if model.outputs else "The number of the model's outputs"
        raise errors.InputError(f"{what} must be at least the {classes:,} classes.")
    if shape and len(shape) == 1 and shape[0] > (named := len(dataset.class_names or ())) > 0:
        notes.add(
            f"The model has {shape[0]:,} outputs for {named:,} classes. The others count as wrong "
            "answers in the metrics, and are never predicted."
        )
        return named
    return None


def _output_shape(
    model: ModelConfig, dataset: Dataset, outputs: int, dtype: Any
) -> tuple[int, ...] | None:
    """For one example, if the model returns one array."""
    found = _trace(model, dataset, outputs, dtype).out_info
    return found.shape[1:] if hasattr(found, "shape") else None


def _trace(model: ModelConfig, dataset: Dataset, outputs: int, dtype: Any) -> Any:
    shape, key = dataset.train["x"].shape[1:], jax.random.key(0)
    example = {"x": (shape, dtype), **_further(dataset)}
    init, apply = flax_tasks.as_functions(modules.sized(model, shape, outputs), example)
    with traced("model.module"):
        forward = jax.jit(lambda batch: apply(*init(key), batch, key, True)[0])
        return forward.trace(modes.zeros(example, 2))


def _stand_in(model: ModelConfig, dataset: Dataset, dtype: Any) -> Task:
    """Uses its inputs as the task will, which cannot be made before their type is known."""
    if model.task:
        return model.task
    shape = dataset.train["x"].shape[1:]
    example = {"x": (shape, dtype), **_further(dataset)}
    functions = flax_tasks.as_functions(modules.sized(model, shape, model.outputs or 2), example)
    return flax_tasks.supervised(*functions, losses.Loss(None, lambda outputs, y: y))


def _as_amounts(dataset: Dataset) -> Dataset:
    names = dataset.class_names or []
    if list(names) != [str(label) for label in range(len(names))]:
        raise errors.InputError(f"Regression needs numbers as labels, not texts like {names[0]!r}.")
    if dataset.train["y"].dtype.kind != "f":
        dataset = _cast(dataset, "y", np.float32)
    return dataclasses.replace(dataset, class_names=None)


def _range(model: ModelConfig, dataset: Dataset) -> tuple[float, float]:
    """The least and the largest of the labels that count."""
    for split, arrays in (("training", dataset.train), ("test", dataset.test)):
        if model.ignore_label is not None and (arrays["y"] == model.ignore_label).all():
            raise errors.InputError(f"model.ignore_label leaves no label in the {split} set.")
    labels = np.concatenate([dataset.train["y"], dataset.test["y"]])
    labels = labels if model.ignore_label is None else labels[labels != model.ignore_label]
    return float(labels.min()), float(labels.max())


def _are_classes(model: ModelConfig, dataset: Dataset) -> bool:
    least, largest = _range(model, dataset)
    return least >= 0 and largest < 10 * MAX_CLASSES and _is_whole(dataset, "y")


def _is_whole(dataset: Dataset, key: str) -> bool:
    return all(
        a.is_whole
        if isinstance(a, Mapped)
        else a.dtype.kind != "f" or not ((a[:100] % 1).any() or (a % 1).any())
        for a in (dataset.train[key], dataset.test[key])
    )


def _cast(dataset: Dataset, key: str, dtype: Any) -> Dataset:
    train, test = ({**s, key: s[key].astype(dtype)} for s in (dataset.train, dataset.test))
    return dataclasses.replace(dataset, train=train, test=test)
