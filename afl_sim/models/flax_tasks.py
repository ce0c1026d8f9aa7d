"""Tasks from Flax models, NNX or Linen, and from PyTorch modules."""

import functools
import inspect
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from afl_sim.base import compiling, errors
from afl_sim.base.records import Tree, names_of
from afl_sim.base.tracing import traced
from afl_sim.data import Data, samples
from afl_sim.data.dataset import Batch
from afl_sim.models import ends, linen_models, losses, modes, nnx_models, summaries, taps
from afl_sim.models.losses import Score
from afl_sim.models.predictor import Bound
from afl_sim.models.task import LOGITS, Task

IGNORED_LABEL = errors.whole(-(2**31), 2**31 - 1)
METRICS = summaries.NAMES | errors.Accepts(
    "a dict of functions", lambda v: isinstance(v, Mapping) and all(map(callable, v.values()))
)
TRAINABLE = errors.Accepts(
    "NNX filters such as nnx.LoRAParam, or substrings of parameters' paths, but no mixture",
    lambda v: are_substrings(v) or all(map(callable, v if type(v) in (list, tuple) else [v])),
)


def flax_task(
    model: Any,
    input_shape: tuple[int, ...] | None = None,
    *,
    loss: Score | str | None = None,
    metrics: Mapping[str, Score] | Sequence[str] | None = None,
    input_dtype: Any = "float32",
    further_inputs: modes.Example | None = None,
    ignore_label: int | None = None,
    trainable: Any = None,
    class_weight: Sequence[float] | None = None,
    label_scale: tuple[Any, Any] | None = None,
    features: str | None = None,
) -> Task:
    """The task of predicting a batch's `y` from its `x`. By default, classification.

    Dropout and BatchNorm are switched between training and evaluation: through NNX's `train()`
    and `eval()`, and through arguments or fields with names such as `train` or `deterministic`.

    Args:
        model: a function `rngs -> nnx.Module`, which the simulation's seed initialises; an NNX
            module, whose weights are version 0; a Linen module; or a `torch.nn.Module`, whose
            weights are version 0 too, and which gets images with their channels first.
        input_shape: of one example. Linen and PyTorch need it, and `input_dtype`.
        further_inputs: a batch's other arrays reach the model's arguments of their names. For a
            Linen module, this gives each one's shape and type, as in `{"context": ((3,), float)}`.
        loss: `(outputs, y) -> losses`, or `cross_entropy` (the default), `binary_cross_entropy`,
            `mse` or `mae`. The first two also report `accuracy`, and the last two each other. It
            may also be a loss of PyTorch's.
        metrics: more such functions by name, or a list of metrics of the whole set: `auc`, `f1`,
            `macro_f1`, `balanced_accuracy` and `perplexity`.
        ignore_label: positions with this label count in neither the loss nor the metrics.
        trainable: an NNX filter such as `nnx.LoRAParam`, or substrings of parameters' paths. All
            other parameters are frozen. By default a model with LoRA adapters trains only those,
            and `"*"` trains everything.
        class_weight: a factor for each class's training loss.
        label_scale: a mean and a deviation. The model learns labels that are standardised by
            them, while losses, metrics and predictions are in the labels' own units.
        features: the layer whose input a hook gets as the features. By default the last.

    Examples:
        >>> task = flax_task(lambda rngs: nnx.Linear(64, 1, rngs=rngs), loss="mse")
    """
    arguments = dict(locals())
    (losses.LOSS | errors.NONE).check(loss=loss)
    (IGNORED_LABEL | errors.NONE).check(ignore_label=ignore_label)
    (TRAINABLE | errors.NONE).check(trainable=trainable)
    (METRICS | errors.NONE).check(metrics=metrics)
    known = losses.describe(loss, ignore_label)
    if summaries.listed(metrics) and known.name in ("mse", "mae"):
        raise errors.ArgumentError("metrics", f"are for classification, and the loss is {loss}.")
    if "perplexity" in summaries.listed(metrics) and (known.name != "cross_entropy" or known.score):
        raise errors.ArgumentError("metrics", "has perplexity, which needs the loss cross_entropy.")
    if modes.is_torch(model):
        from afl_sim.pytorch.modules import Converted

        model = Converted(model)
    if isinstance(model, modes.Foreign) and callable(loss) and known.score is loss:
        known = known._replace(score=model.in_jax("model.loss", loss))
    if isinstance(model, modes.Foreign) and isinstance(metrics, Mapping):
        metrics = {k: model.in_jax(f"model.metrics[{k!r}]", v) for k, v in metrics.items()}
    example = {"x": (input_shape, input_dtype), **(further_inputs or {})}
    init, apply = _functions(model, abstract := _structure(model), example)
    if is_nnx := _is_nnx(model):
        nnx_models.warn_of_inner_modes(abstract)
    if trainable is None and isinstance(model, modes.Foreign):
        trainable = functools.partial(operator.contains, model.trained())
    elif trainable is None and (adapters := _adapters(abstract, init)):
        trainable = functools.partial(operator.contains, adapters)
    elif trainable is not None and not are_substrings(trainable):
        if not is_nnx:
            problem = "must be substrings for a Linen or PyTorch module."
            raise errors.ArgumentError("trainable", problem)
        trainable = functools.partial(operator.contains, nnx_models.matching(abstract, trainable))

    def module(params: Tree, stats: Tree) -> nnx.Module:
        merged = nnx_models.for_evaluation(abstract, params, stats) if is_nnx else None
        source = model if isinstance(model, modes.Foreign) else None
        return merged or Bound(apply, params, stats, source, modes.input_names(abstract))

    def outputs(train: bool, params: Tree, stats: Tree, batch: Batch) -> Any:
        return apply(params, stats, batch, jax.random.key(0), train).outputs

    @functools.lru_cache(maxsize=1)  # for the cells of a sweep
    def check_shapes(structure: Any, *kinds: Any) -> None:
        shapes = jax.tree.unflatten(structure, itertools.starmap(jax.ShapeDtypeStruct, kinds))
        with traced("model.module"):
            jaxprs = [jax.make_jaxpr(outputs, 0)(train, *shapes).jaxpr for train in (True, False)]
        is_entropy = known.name in ("cross_entropy", "binary_cross_entropy")
        if is_entropy and known.takes_logits and any(map(ends.gives_probabilities, jaxprs)):
            raise errors.InputError(
                "model.module ends in a sigmoid or softmax, but the loss takes logits. Remove "
                "that last step, or give a model.loss that takes probabilities."
            )
        if is_nnx:
            nnx_models.refuse_writes(abstract, *shapes)

    def check(params: Tree, stats: Tree, like: Batch, data: Data, has_short_batches: bool) -> None:
        check_shapes(*compiling.types_of((params, stats, like)))
        if isinstance(model, modes.Foreign):
            model.check(data, has_short_batches)
        for score in (known.score, *(metrics.values() if isinstance(metrics, Mapping) else ())):
            if score and hasattr(score, "check"):  # as it may be PyTorch's
                shapes = jax.eval_shape(functools.partial(outputs, True), params, stats, like)
                score.check(shapes, samples.labels(data))

    first = functools.partial(compiling.eagerly, init)
    task = supervised(first, apply, known, metrics, ignore_label, class_weight, label_scale)
    if takes_width(model):
        task = task.replace(narrow=lambda width: _narrow(arguments, width))
    return task.replace(trainable=trainable, module=module, check=check, features=features)


def takes_width(model: Any) -> bool:
    """Whether it is a function that makes a module, with a share of its units as `width`."""
    is_module = isinstance(model, nnx.Module | modes.Foreign) or modes.is_torch(model)
    if is_module or not _is_nnx(model):
        return False
    function = getattr(model, "func", model)
    function = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
    width = inspect.signature(function).parameters.get("width")
    return width is not None and width.default in (1, width.empty)


def _narrow(arguments: dict[str, Any], width: float) -> Task:
    narrow: Any = {"model": functools.partial(arguments["model"], width=width)}
    return flax_task(**arguments | narrow)


def _adapters(abstract: Any, init: modes.Init) -> frozenset[str]:
    names: Iterable[str]
    if not _is_nnx(abstract):
        names = names_of(jax.eval_shape(lambda: init(jax.random.key(0)))[0])
    elif typed := nnx_models.matching(abstract, nnx.LoRAParam):
        return typed
    else:
        names = nnx_models.matching(abstract, nnx.Param)
    return frozenset(name for name in names if {"lora_a", "lora_b"} & {*name.lower().split("/")})


def are_substrings(value: Any) -> bool:
    return all(isinstance(s, str) for s in (value if type(value) in (list, tuple) else [value]))


def _is_nnx(model: Any) -> bool:
    """A module, or a function that makes one."""
    is_linen = not isinstance(model, nnx.Module) and hasattr(model, "init_with_output")
    return not (is_linen or isinstance(model, modes.Foreign))


def input_names(model: Any) -> frozenset[str]:
    return modes.input_names(_structure(model))


def as_functions(model: Any, example: modes.Example) -> tuple[modes.Init, modes.Apply]:
    return _functions(model, _structure(model), example)


def _structure(model: Any) -> Any:
    """A module of another kind than NNX serves as it is."""
    with traced("model.module"):
        return nnx_models.structure(model) if _is_nnx(model) else model


def _functions(model: Any, abstract: Any, example: modes.Example) -> tuple[modes.Init, modes.Apply]:
    with traced("model.module"):
        if _is_nnx(model):
            return nnx_models.as_functions(model, abstract)
        if example["x"][0] is None:
            raise errors.ArgumentError("input_shape", "is needed for a Linen or PyTorch module.")
        if isinstance(model, modes.Foreign):
            return model.functions(example)
        return linen_models.as_functions(model, example)


def supervised(
    init: modes.Init,
    apply: modes.Apply,
    loss: losses.Loss,
    metrics: Any = None,
    ignore_label: int | None = None,
    class_weight: Sequence[float] | None = None,
    label_scale: tuple[Any, Any] | None = None,
) -> Task:
    named = losses.NAMED.get(loss.name or "", {}) | ({"loss": loss.score} if loss.score else {})
    of_set = {name: summaries.NAMED[name] for name in summaries.listed(metrics)}
    objective, scores = named["loss"], {**named, **({} if of_set else metrics or {})}
    postprocess = label_scale and (lambda outputs: losses.in_units(outputs, *label_scale))
    postprocess = postprocess or loss.adapt
    if label_scale:
        objective = losses.standardized(objective, *label_scale)
    if class_weight is not None:
        objective = losses.weighted(objective, class_weight)
    if ignore_label is not None:
        objective = losses.ignoring("loss", objective, ignore_label)
        scores = {name: losses.ignoring(name, fn, ignore_label) for name, fn in scores.items()}

    def adapted(outputs: Any) -> Any:
        return taps.marked(loss.adapt(outputs) if loss.adapt else outputs)

    def train(params: Tree, stats: Tree, batch: Batch, key: jax.Array) -> tuple[jax.Array, Tree]:
        with traced("model.module"):
            outputs, stats, sown = apply(params, stats, batch, key, True)
        with traced("model.loss"):
            values = objective(adapted(outputs), batch["y"])
        if loss.class_weight is not None:
            values = losses.as_weighted_mean(values, loss.class_weight, batch, ignore_label)
        for penalty in jax.tree.leaves(sown):
            if jnp.size(penalty) != 1:
                raise errors.InputError(
                    f"model.module sows a loss of the shape {penalty.shape}. Sow its sum or its "
                    "mean, which is then added to the training loss."
                )
            values += jnp.squeeze(penalty)
        return values, stats

    def evaluate(params: Tree, stats: Tree, batch: Batch) -> dict[str, jax.Array]:
        with traced("model.module"):
            outputs = apply(params, stats, batch, jax.random.key(0), False).outputs
        values, outputs = {}, adapted(outputs)
        outputs = losses.in_units(outputs, *label_scale) if label_scale else outputs
        if of_set.keys() - {"perplexity"}:
            several = loss.name == "binary_cross_entropy"
            values[LOGITS] = losses.logits_of_set(outputs, batch["y"], several)
        for name, score in scores.items():
            with traced("model.loss" if name == "loss" else f"model.metrics[{name!r}]"):
                values[name] = score(outputs, batch["y"])
        return values

    def counted(batch: Batch) -> jax.Array:
        return losses.counts(batch["y"], ignore_label or 0)

    def weights(batch: Batch) -> jax.Array:
        return counted(batch).reshape(len(batch["y"]), -1).sum(axis=1)

    task = Task(init, train, evaluate, True, postprocess=postprocess, summaries=of_set)
    return task if ignore_label is None else task.replace(weights=weights, counted=counted)
