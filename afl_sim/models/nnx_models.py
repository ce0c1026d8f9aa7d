"""An NNX module as two pure functions."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from afl_sim.base import errors
from afl_sim.base.records import Tree, is_key, names_of
from afl_sim.data.dataset import Batch
from afl_sim.models import filler, modes
from afl_sim.models.weights import by_name

_log = logging.getLogger(__name__)


def as_functions(model: Any, abstract: nnx.Module) -> tuple[modes.Init, modes.Apply]:
    """`model` is a module, or a function `rngs -> module`, and `abstract` is its `structure`."""
    given = isinstance(model, nnx.Module)
    graph, (_, streams, constants) = nnx.graphdef(abstract), _parts(abstract)

    def init(key: jax.Array) -> tuple[Tree, Tree]:
        params, _, stats = _parts(abstract if given else model(nnx.Rngs(key)))
        return params, _select(stats, like=constants)

    def apply(
        params: Tree, stats: Tree, batch: Batch, key: jax.Array, train: bool
    ) -> modes.Applied:
        def call(batch: Batch, masking: filler.Masking | None) -> modes.Applied:
            module = nnx.merge(graph, params, _reseed(streams, key), stats)
            outputs = _call(module, batch, key, train, masking)
            sown = nnx.state(module, _is_loss)
            others = nnx.state(module, nnx.All(nnx.Intermediate, nnx.Not(_is_loss)))
            modes.refuse_stray_losses(names_of(nnx.to_pure_dict(others, _value)))
            return modes.Applied(outputs, _select(_parts(module)[2], like=stats), sown)

        return filler.left_out(call, batch) if _norms(abstract) else call(batch, None)

    return init, apply


def _is_loss(path: Any, leaf: Any) -> bool:
    return "loss" in type(leaf).__name__.lower()


def refuse_writes(abstract: nnx.Module, params: Tree, stats: Tree, batch: Batch) -> None:
    """Refuses a model whose call changes a parameter, since only an optimizer's changes last.

    It needs only the arguments' shapes.
    """
    # These derive their layer's weights anew in each call.
    derived = tuple(
        "".join(f"{name}/" for name in path)
        for path, part in nnx.iter_modules(abstract)
        if isinstance(part, nnx.SpectralNorm | nnx.WeightNorm)
    )

    def changes(params: Tree, stats: Tree, batch: Batch) -> dict[str, jax.Array]:
        key = jax.random.key(0)
        module = nnx.merge(nnx.graphdef(abstract), params, _reseed(_parts(abstract)[1], key), stats)
        _call(module, batch, key, True, None)
        before, after = by_name(params, None), by_name(_parts(module)[0], None)
        moved = (name for name, value in before.items() if after.get(name, value) is not value)
        return {k: (after[k] != before[k]).any() for k in moved if not k.startswith(derived)}

    # A transform such as nnx.scan writes back what it read. Wild values tell that from a cap.
    if jax.eval_shape(changes, params, stats, batch):
        wild = optax.tree.scale(100, optax.tree.random_like(jax.random.key(0), params))
        flags = jax.jit(changes)(wild, optax.tree.ones_like(stats), optax.tree.zeros_like(batch))
        if written := [name for name, flag in flags.items() if flag]:
            raise errors.InputError(
                f"model.module writes to its parameter {written[0]!r} when it is called. Compute "
                "with a changed copy, or constrain it in client.optimizer."
            )


def _call(module: nnx.Module, batch: Batch, key: jax.Array, train: bool, masking: Any) -> Any:
    _set_mode(module, train)
    arguments, rngs = modes.arguments(module, train, key), modes.parameters(module).get("rngs")
    # An optional `rngs` is given in training, unless the module has streams.
    if rngs and (rngs.default is rngs.empty or (train and not _parts(module)[1])):
        arguments["rngs"] = nnx.Rngs(jax.random.fold_in(key, 2**21))
    for _, part in nnx.iter_modules(module):
        is_of_flax = type(part).__module__.startswith("flax.")
        if isinstance(part, nnx.MultiHeadAttention) or not is_of_flax:
            object.__setattr__(part, "__class__", _keeping_what_is_sown(type(part)))
    for place, norm in enumerate(_norms(module) if masking else ()):
        if isinstance(norm, nnx.BatchNorm):
            subclass = _masking(type(norm), functools.partial(masking, place))
            object.__setattr__(norm, "__class__", subclass)
    return module(batch["x"], **modes.further_inputs(module, batch), **arguments)


@functools.cache
def _keeping_what_is_sown(kind: Any) -> type:
    """`nnx.capture` must know each type beforehand, and would drop a loss of any other."""

    def sow(
        self: Any,
        variable_type: Any,
        name: str,
        value: Any,
        reduce_fn: Any = lambda earlier, value: (*earlier, value),
        init_fn: Any = tuple,
    ) -> bool:
        if hasattr(self, "__captures__"):  # the model's own
            return bool(kind.sow(self, variable_type, name, value, reduce_fn, init_fn))
        if isinstance(variable_type, str):
            variable_type = nnx.variable_type_from_name(variable_type, allow_register=True)
        if not hasattr(self, name):
            setattr(self, name, variable_type(reduce_fn(init_fn(), value)))
        elif type(known := getattr(self, name)) is variable_type:
            known.set_value(reduce_fn(known.get_value(), value))
        else:
            raise errors.InputError(f"model.module sows {name!r}, which names something else too.")
        return True

    return type(kind.__name__, (kind,), {"sow": sow})


def _masking(kind: Any, masked: Any) -> type:
    def call(self: Any, x: jax.Array, *args: Any, **options: Any) -> Any:
        return kind.__call__(self, x, *args, **masked(x, options))

    return type(kind.__name__, (kind,), {"__call__": call})


def matching(abstract: nnx.Module, wanted: Any) -> frozenset[str]:
    """The paths of the parameters that an NNX filter takes."""
    taken = nnx.state(abstract, nnx.All(nnx.Param, wanted))
    return frozenset(names_of(nnx.to_pure_dict(taken, _value)))


def for_evaluation(abstract: nnx.Module, params: Tree, stats: Tree) -> nnx.Module | None:
    """The module with those arrays, unless a call of it needs more than its input."""
    if modes.arguments(abstract, False, jax.random.key(0)) or "rngs" in modes.parameters(abstract):
        return None
    module = nnx.clone(abstract)
    for part in (params, _reseed(_parts(abstract)[1], jax.random.key(0)), stats):
        nnx.update(module, part)
    _set_mode(module, False)
    return module


def warn_of_inner_modes(abstract: nnx.Module) -> None:
    _set_mode(training := nnx.clone(abstract), True)
    for path, part in nnx.iter_modules(training):
        for name in _contrary_flags(part, True):
            where = ".".join(map(str, (*path, name)))
            _log.warning("The model's %s stays %s in training too.", where, getattr(part, name))


def structure(model: Any) -> nnx.Module:
    """A copy, which is slow to make. One that was left in `eval()` is set to training."""
    given = isinstance(model, nnx.Module)
    module = nnx.clone(model) if given else _without_values(model)
    parts = [part for _, part in nnx.iter_modules(module)]
    dropouts = [vars(part)["deterministic"] for part in parts if _has_dropout(part)]
    # A function that builds every BatchNorm frozen means it, unless its dropout is off too.
    if (given or dropouts) and all(dropouts) and all(n.use_running_average for n in _norms(module)):
        for norm in _norms(module):
            norm.use_running_average = False
    return module


def _has_dropout(part: Any) -> bool:
    return "deterministic" in vars(part) and getattr(part, "dropout_rate", 1) > 0


def _without_values(make: Any) -> Any:
    """NNX takes a plain array made in a trace for static, so such a module gets its values."""

    def build() -> nnx.Module | None:
        module = make(nnx.Rngs(0))
        values = [value for _, part in nnx.iter_modules(module) for value in vars(part).values()]
        static = jax.tree.leaves([x for x in values if not nnx.is_data(x)], is_leaf=nnx.is_data)
        return None if any(isinstance(value, jax.Array) for value in static) else module

    abstract = nnx.eval_shape(build)
    return make(nnx.Rngs(0)) if abstract is None else abstract


def _contrary_flags(part: Any, train: bool) -> list[str]:
    flags = modes.flags(train).items()
    return [n for n, v in flags if vars(part).get(n) is (not v) and n != "use_running_average"]


def _norms(module: nnx.Module) -> list[Any]:
    return [part for _, part in nnx.iter_modules(module) if hasattr(part, "use_running_average")]


def _set_mode(module: Any, train: bool) -> None:
    """An inner part that was built for evaluation, such as a frozen BatchNorm, stays so."""
    frozen = [norm for norm in _norms(module) if norm.use_running_average]
    switch = "train" if train else "eval"
    getattr(type(module), switch)(module)
    for norm in frozen:
        norm.use_running_average = True
    whole = not train or _contrary_flags(module, train)  # all of it was built for evaluation
    for _, part in nnx.iter_modules(module) if whole else ():
        for name in _contrary_flags(part, train):
            setattr(part, name, modes.flags(train)[name])


def _parts(module: nnx.Module) -> list[Tree]:
    """Parameters, random streams and all lasting other state, as pure dicts."""
    kinds: Any = nnx.Param, nnx.RngState, nnx.Not(nnx.Intermediate)
    return [nnx.to_pure_dict(part, _value) for part in nnx.state(module, *kinds)]


def _value(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf


def _select(state: Tree, like: Tree) -> Tree:
    """Leaves out whatever a call has sown, and puts back the arrays that a trace has hidden."""
    if not isinstance(like, dict):
        return state
    return {name: _select(state.get(name, part), part) for name, part in like.items()}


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
