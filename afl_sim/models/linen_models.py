"""A Linen module as two pure functions."""

import collections
import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from afl_sim.base.records import Tree, names_of
from afl_sim.data.dataset import Batch
from afl_sim.models import filler, modes


class _Streams:
    """The named random streams that a model uses in training."""

    def __init__(self) -> None:
        self.by_module = collections.defaultdict[Any, set[str]](set)
        self.optional = set[str]()  # asked for with `has_rng`

    @property
    def names(self) -> set[str]:
        return set().union(*self.by_module.values())

    def keys(self, key: jax.Array, train: bool) -> dict[str, jax.Array]:
        # Linen gives each module its own draws, so only names within one need different keys.
        apart = any(len(names) > 1 for names in self.by_module.values())
        return {"params": key} | {
            name: jax.random.fold_in(key, zlib.crc32(name.encode())) if apart else key
            for name in self.names - {"params"}
            if train or name not in self.optional
        }

    def record(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """An interceptor of modules' methods."""
        module = context.module

        def make_rng(name: str = "params") -> jax.Array:
            self.by_module[module.path].add(name)
            return type(module).make_rng(module, name)

        def has_rng(name: str) -> bool:
            self.by_module[module.path].add(name)
            self.optional.add(name)
            return bool(type(module).has_rng(module, name))

        vars(module).update(make_rng=make_rng, has_rng=has_rng)
        try:
            return call(*args, **kwargs)
        finally:
            vars(module).pop("make_rng", None), vars(module).pop("has_rng", None)


def as_functions(model: Any, example: modes.Example) -> tuple[modes.Init, modes.Apply]:
    in_mode, streams = {train: _in_mode(model, train) for train in (False, True)}, _Streams()

    def variables(key: jax.Array, train: bool, **options: Any) -> dict[str, Tree]:
        args, kwargs = _arguments(model, modes.zeros(example, 1), train, key)
        return dict(in_mode[train].init(streams.keys(key, train), *args, **kwargs, **options))

    def shapes(train: bool, **options: Any) -> Any:
        return jax.eval_shape(lambda key: variables(key, train, **options), jax.random.key(0))

    training = _find_streams(lambda: shapes(True), streams)
    # Some layers, such as an auxiliary head, only exist in training.
    counts = [len(jax.tree.leaves(found["params"])) for found in (training, shapes(False))]
    init_in_training = counts[0] > counts[1]
    penalties = [name for name in training if "loss" in name.lower()]
    sown = {name for name, tree in training.items() if _is_sown(name, tree)}.union(penalties)
    everything = shapes(True, mutable=True)
    dropped = (sown | {"intermediates"}).difference(penalties)
    modes.refuse_stray_losses(names_of({name: everything.get(name) for name in dropped}))

    def init(key: jax.Array) -> tuple[Tree, Tree]:
        found = variables(key, init_in_training)
        return found.pop("params"), {name: tree for name, tree in found.items() if name not in sown}

    def apply(
        params: Tree, stats: Tree, batch: Batch, key: jax.Array, train: bool
    ) -> modes.Applied:
        def call(batch: Batch, masking: filler.Masking | None) -> modes.Applied:
            def masked(method: Callable[..., Any], args: Any, options: Any, context: Any) -> Any:
                is_norm = isinstance(context.module, linen.BatchNorm)
                if masking and is_norm and context.method_name == "__call__" and args:
                    options = masking(context.module.path, args[0], options)
                return method(*args, **options)

            args, kwargs = _arguments(model, batch, train, key)
            kwargs |= {"rngs": streams.keys(key, train), "mutable": [*stats, *penalties]}
            with linen.intercept_methods(masked):
                outputs, after = in_mode[train].apply({"params": params, **stats}, *args, **kwargs)
            sown = list(map(after.get, penalties))
            return modes.Applied(outputs, {name: after[name] for name in stats}, sown)

        return filler.left_out(call, batch) if stats else call(batch, None)

    return init, apply


def _arguments(
    model: Any, batch: Batch, train: bool, key: jax.Array
) -> tuple[list[Any], dict[str, Any]]:
    """By position where that is possible, as the `static_argnums` of `linen.remat` need."""
    args = [batch["x"]]
    kwargs = {**modes.further_inputs(model, batch), **modes.arguments(model, train, key)}
    for name, parameter in modes.parameters(model).items():
        if name not in kwargs or parameter.kind is parameter.KEYWORD_ONLY:
            break
        args.append(kwargs.pop(name))
    return args, kwargs


def _find_streams(trace: Callable[[], Any], streams: _Streams) -> Any:
    """Traces until no new name turns up, as one stream may be needed to reach the next."""
    while True:
        known = streams.names
        try:
            with linen.intercept_methods(streams.record):
                result = trace()
        except Exception:
            if streams.names == known:
                raise
        if streams.names == known:
            return result


def _is_sown(collection: str, tree: Tree) -> bool:
    """`sow` appends to a tuple at every call, and perturbations have a batch's shape."""
    entries = jax.tree.leaves(tree, is_leaf=lambda node: type(node) is tuple)
    grows = any(type(entry) is tuple for entry in entries)
    return collection != "params" and (grows or collection == "perturbations")


def _in_mode(part: Any, train: bool, outermost: bool = True) -> Any:
    """A copy with its flags set. An inner module that was built for evaluation stays so."""
    if type(part) in (list, tuple):
        parts = type(part)(_in_mode(item, train, False) for item in part)
        return part if all(a is b for a, b in zip(part, parts, strict=True)) else parts
    if not dataclasses.is_dataclass(part) or isinstance(part, type) or (train and not outermost):
        return part
    is_module, changes = isinstance(part, linen.Module), {}
    for name in (f.name for f in dataclasses.fields(part) if f.init and f.name != "parent"):
        value = new = getattr(part, name)
        unset = value is None and outermost and is_module and name not in modes.parameters(part)
        if name in modes.flags(train) and (isinstance(value, bool) or unset):
            new = modes.flags(train)[name]
        elif name not in modes.flags(train):
            new = _in_mode(value, train, outermost and not isinstance(value, linen.Module))
        if new is not value:
            changes[name] = new
    return dataclasses.replace(part, **changes) if changes else part
