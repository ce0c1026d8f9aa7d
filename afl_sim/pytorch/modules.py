"""A `torch.nn.Module` as two pure functions."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from afl_sim.base import errors
from afl_sim.base.records import Tree
from afl_sim.models import modes
from afl_sim.pytorch import checks, graphs
from afl_sim.pytorch.layers import Context

_EXAMPLES = 4  # from which a graph is made and checked


class Converted(modes.Foreign):
    """A copy of the module, whose arrays go by the names of its `state_dict`.

    Args:
        module: if it is in training, its parts that are in `eval()` stay so.
        has_channels: whether the last axis of an input goes to place 1. By default, for images.
    """

    def __init__(self, module: torch.nn.Module, has_channels: bool | None = None) -> None:
        self._module, self._has_channels = copy.deepcopy(module).cpu().float(), has_channels
        if not module.training:
            self._module.train()
        self._programs: dict[Any, list[Any]] = {}

    def functions(self, shape: tuple[int, ...], dtype: Any) -> tuple[modes.Init, modes.Apply]:
        self._try(shape, dtype)
        stored = self._module.state_dict().keys()
        params = {k: graphs.as_numpy(own) for k, own in self._module.named_parameters()}
        stats = {k: graphs.as_numpy(own) for k, own in self._module.named_buffers() if k in stored}
        return lambda key: (dict(params), dict(stats)), self._apply

    def trained(self) -> frozenset[str]:
        return frozenset(k for k, own in self._module.named_parameters() if own.requires_grad)

    def restored(self, arrays: Mapping[str, Any]) -> torch.nn.Module:
        """A copy with those parameters and buffers, set for evaluation."""
        module = copy.deepcopy(self._module).eval()
        for name, own in (*module.named_parameters(), *module.named_buffers()):
            if name in arrays:
                own.data.copy_(torch.from_numpy(np.array(arrays[name])))
        return module

    def _apply(
        self, params: Tree, stats: Tree, x: jax.Array, key: Any, train: bool, real: Any = None
    ) -> modes.Applied:
        with jax.core.eval_context():
            program = self._program(x.shape, x.dtype, train)
        x = x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x
        outputs, changed = self._evaluate(program, {**params, **stats}, x, Context(key, real))
        if strays := changed.keys() - stats.keys():
            raise errors.InputError(f"model.module changes {min(strays)!r}: make it persistent.")
        return modes.Applied(outputs, {**stats, **(changed if train else {})}, None)

    def _evaluate(self, program: Any, arrays: Mapping[str, Any], x: Any, context: Context) -> Any:
        named = [
            *self._module.named_parameters(remove_duplicate=False),
            *self._module.named_buffers(remove_duplicate=False),
        ]
        firsts = {id(own): name for name, own in reversed(named)}  # tied arrays have several names
        tied = {name: arrays[firsts[id(own)]] for name, own in named if firsts[id(own)] in arrays}
        return graphs.evaluate(program, tied, x, self._is_last(x.shape), context)

    def _program(self, shape: tuple[int, ...], dtype: Any, train: bool) -> Any:
        known = self._programs.setdefault((shape[1:], np.dtype(dtype).kind == "f", train), [])
        for count in (_EXAMPLES, shape[0]):
            if not any(graphs.takes(own, count) for own in known):
                known.append(
                    self._checked_program(self._example((count, *shape[1:]), dtype), train)
                )
        return next(own for own in known if graphs.takes(own, shape[0]))

    def _checked_program(self, x: torch.Tensor, train: bool) -> Any:
        named = *self._module.named_parameters(), *self._module.named_buffers()
        arrays, given = {name: graphs.as_numpy(own) for name, own in named}, graphs.as_numpy(x)
        given = np.moveaxis(given, 1, -1) if self._is_last(x.shape) else given
        with _in_mode(self._module, train) as module, torch.random.fork_rng([]):
            program = graphs.export(module, x)

            def ours(own: Mapping[str, Any]) -> Any:
                return self._evaluate(program, own, jnp.asarray(given), Context(None, None))

            checks.compare(module, x, arrays, ours)
        return program

    def _try(self, shape: tuple[int, ...], dtype: Any) -> None:
        """One call in PyTorch, which also gives lazy layers their weights."""
        x = self._example((_EXAMPLES, *shape), dtype)
        try:
            with _in_mode(self._module, False) as module, torch.no_grad(), seeded():
                module(x)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise errors.InputError(
                f"model.module fails on a batch of {x.dtype} {tuple(x.shape)}"
                f"{graphs.where(error)}: {cause:.200}"
            ) from error

    def _example(self, shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
        """Values from 0 to 2, which are valid as ids too."""
        values = np.random.default_rng(0).uniform(0, 2, shape)
        values = np.moveaxis(values, -1, 1) if self._is_last(shape) else values
        kind = torch.float32 if jnp.issubdtype(dtype, jnp.floating) else torch.int64
        return torch.from_numpy(np.ascontiguousarray(values)).to(kind)

    def _is_last(self, shape: tuple[int, ...]) -> bool:
        return len(shape) > 2 and bool(self._has_channels or len(shape) > 3)


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """New modules get the same weights in every process. PyTorch's own stream is left as it is."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@contextlib.contextmanager
def _in_mode(module: torch.nn.Module, train: bool) -> Iterator[torch.nn.Module]:
    flags = [(part, part.training) for part in module.modules()]
    try:
        yield module if train else module.eval()
    finally:
        for part, flag in flags:
            part.training = flag
