"""What a model makes of its inputs, and so how they may be laid out and scaled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base import errors
from afl_sim.data import Dataset, copies, layouts, mapped, preprocessing
from afl_sim.data.dataset import Batch, Notes, Subjects
from afl_sim.experiment.settings.config import Config
from afl_sim.models import ends
from afl_sim.models.modes import is_torch
from afl_sim.models.task import Task, example_losses, initial_model
from afl_sim.privacy.settings import NotPrivateError
from afl_sim.rewrites.interpreter import with_rules

_CONVOLUTIONAL = ("cnn", "mcmahan_cnn", "resnet18", "mobilenet_v2")
_DISCRETE = ("convert_element_type", "floor", "round", "eq", "ne")


class Scaling(NamedTuple):
    kind: str  # which a run stores, so that it never goes on or predicts with another
    preprocess: Callable[[Batch], Batch] | None


def laid_out(config: Config, dataset: Dataset, notes: Notes) -> Dataset:
    """With the channels last."""
    axis, shape = config.data.channel_axis, dataset.train["x"].shape
    takes_first = is_torch(config.model.module) or config.model.name == "transformers"
    if axis is None and layouts.looks_channels_first(shape) and takes_first:
        axis = 1  # and the model moves them back
    elif axis is None and layouts.looks_channels_first(shape):
        if config.model.module or config.model.task:
            raise errors.InputError(
                f"x has the shape {shape}, which looks like channels first. Set "
                "data.channel_axis=1 to move them last, or -1 if your model takes x as it is."
            )
        axis = 1 if config.model.name in _CONVOLUTIONAL else None
    return dataset if axis is None else layouts.channels_last(dataset, axis, notes)


def find_ids(make_task: Callable[[Any], Task], train: Batch, standardize: bool) -> np.ndarray:
    """For each place on the last axis of `x`, whether the model takes whole numbers there as ids.

    `make_task` gets the type of `x`.
    """
    x = train["x"]
    whole = _whole_columns(x[:100])
    if not whole.any():
        return whole
    whole = _whole_columns(mapped.sample(x))
    try:
        loss, arguments = _as_function(make_task(np.float32), train, np.float32)
        is_discrete = ends.converts(loss, *arguments)
    except Exception:  # it takes integers only, or has a fault that shows when it is built
        return np.full(len(whole), whole.all() and _runs_on_integers(make_task, train, standardize))
    if not is_discrete:
        return np.zeros_like(whole)
    found = _discrete_columns(loss, arguments)
    return whole & found if found.any() else whole  # a loop in the model may hide which


def _whole_columns(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "f":
        return np.ones(x.shape[-1], bool)
    return (x % 1 == 0).reshape(-1, x.shape[-1]).all(axis=0)


def _as_function(
    task: Task, train: Batch, dtype: Any
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The losses as a function of `x`, the statistics and all else, with the shapes of those."""
    key = jax.random.key(0)
    batch = {
        name: jax.ShapeDtypeStruct((2, *a.shape[1:]), jax.dtypes.canonicalize_dtype(a.dtype))
        for name, a in train.items()
    }
    params, stats = jax.eval_shape(functools.partial(initial_model, task), key)

    def loss(x: jax.Array, stats: Any, rest: Any) -> Any:
        return example_losses(task, rest[0], stats, rest[1] | {"x": x}, key)

    return loss, (jax.ShapeDtypeStruct(batch["x"].shape, dtype), stats, (params, batch))


def _runs_on_integers(make_task: Callable[[Any], Task], train: Batch, standardize: bool) -> bool:
    try:
        loss, arguments = _as_function(make_task(np.int32), train, np.int32)
        has_amounts = ends.converts(loss, *arguments)
    except Exception:
        return False
    if has_amounts and standardize:
        raise errors.InputError(
            "The model takes some inputs as ids and others as amounts. Cast the ids in the model, "
            "as in x[:, 0].astype(int), so that the rest can be scaled, or set "
            "data.standardize=False."
        )
    return True


def _discrete_columns(loss: Callable[..., Any], arguments: tuple[Any, ...]) -> np.ndarray:
    """Those on which a value that is rounded or compared depends, found by its derivative."""

    def sum_of_discrete(x: jax.Array) -> jax.Array:
        terms = [0 * x.sum()]

        def note(equation: Any, scope: Any) -> None:
            is_float = jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)
            if equation.primitive.name != "convert_element_type" or not is_float:
                terms.extend(jnp.square(operand).sum() for operand in scope.operands(equation))

        rest = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), arguments[1:])
        with_rules(loss, dict.fromkeys(_DISCRETE, note))(x, *rest)
        return sum(terms)  # type: ignore[return-value]

    slopes = np.asarray(jax.jit(jax.grad(sum_of_discrete))(np.full(arguments[0].shape, 1.25, "f")))
    return (slopes != 0).reshape(-1, slopes.shape[-1]).any(axis=0)


def holds_private_rows(config: Config) -> bool:
    return config.privacy.clip is not None and config.data.path is not None


def hidden_subjects(config: Config, dataset: Dataset) -> Subjects | None:
    """Those whom privacy hides with all of their examples."""
    if config.privacy.unit != "example":
        return None
    if config.data.window and not dataset.subjects:
        reason = "one measurement is in several examples. Name each series by data.group_column"
        raise NotPrivateError("data.window", reason)
    if (subjects := dataset.subjects) and subjects.unnamed:
        reason = f"{subjects.unnamed:,} training examples have none, and may be of one person"
        raise NotPrivateError(f"the id {subjects.name}", f"{reason}. Fill them in, or drop them")
    is_shuffled = dataset.is_split_drawn or config.data.validation_fraction
    is_real = config.data.path and config.data.partition == "natural"
    if is_real and is_shuffled and dataset.lots is None:
        reason = "one example could move many others across it. Give the split in your files"
        what = "a shuffled split" if dataset.is_split_drawn else "data.validation_fraction"
        raise NotPrivateError(what, f"{reason}, or use a table with data.split_by_lot")
    return subjects


def choose_scaling(
    config: Config, dataset: Dataset, x: np.ndarray, ids: np.ndarray, notes: Notes
) -> Scaling:
    """`x` holds the training inputs, and `ids` is from `find_ids`."""
    is_private = holds_private_rows(config)
    if is_private and (fitted := (hidden_subjects(config, dataset) or dataset).fitted):
        advice = "" if dataset.reference else ". Public rows may serve, as data.reference"
        reason = f"{fitted} would come from the clients' rows{advice}"
        raise NotPrivateError("data.path", reason)
    if is_private and dataset.reference and _is_the_data(dataset.reference["x"], dataset):
        raise NotPrivateError("data.reference", "it holds the clients' own rows")
    if dataset.reference:
        x, is_private = dataset.reference["x"], False
    if ids.all() or (ids.any() and not config.data.standardize):
        notes.add("The model looks its inputs up as ids, so they are not standardised or scaled.")
        return Scaling("none", None)
    if not config.data.standardize:
        return Scaling("bytes", preprocessing.scale_bytes)
    if is_private and x.dtype == np.uint8 and not ids.any():
        notes.add("With privacy, bytes are divided by 255, and not standardised.")
        return Scaling("bytes", preprocessing.scale_bytes)
    if is_private:
        raise NotPrivateError(
            "data.standardize",
            "means and deviations would come from the clients' rows. Give public rows as "
            "data.reference, or scale the data by public figures and set it to False",
        )
    if isinstance(x, mapped.Mapped):
        notes.add("The inputs are mapped from disk, and standardised by a sample of them.")
    if ids.any():
        names = np.array(dataset.feature_names or [f"column {i}" for i in range(len(ids))])
        notes.add(f"The model takes {', '.join(names[ids]):.200} as ids, which are not scaled.")
        return Scaling("all but ids", preprocessing.standardize(x, channels=True, skip=ids))
    kind = "standardized"
    channels = config.data.channel_axis is not None or bool(config.data.window)
    if not channels and layouts.has_uneven_channels(x):
        kind, channels = "standardized by channel", True
        notes.add("Each channel on the last axis is standardised on its own.")
    is_custom = config.model.module or config.model.task
    padding = layouts.find_padding(x) if is_custom and not dataset.feature_names else None
    if padding:
        kind += " with padding"
        notes.add(f"The zeros at the {padding} of a sequence are padding, and stay zeros.")
    return Scaling(kind, preprocessing.standardize(x, channels=channels, padding=padding))


def _is_the_data(x: np.ndarray, dataset: Dataset) -> bool:
    ours = copies.fingerprints(mapped.sample(x))
    return copies.are_mostly_among(ours, set(copies.fingerprints(dataset.train["x"])))
