"""A module's graph from `torch.export`, and its evaluation in JAX."""

import dataclasses
import logging
import operator
import traceback
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.nn.attention import SDPBackend, sdpa_kernel

from afl_sim.base import errors
from afl_sim.pytorch import layers, operators
from afl_sim.pytorch.layers import Context

Inputs = dict[str, Any]  # `x` comes first, and the others go by their names
_KNOWN = {*operators.ELEMENTWISE, *operators.OTHERS, *layers.CHANNELS_LAST, *layers.OTHERS}
_NOT_DECOMPOSED = {*layers.RECURRENT, *layers.DRAWS, "bilinear", "bucketize"}
_NOT_DECOMPOSED |= {"detach_copy", "elu", "linalg_solve", "linalg_vector_norm"}
_STOP_GRADIENT = torch.ops.aten.detach_copy.default  # which, unlike `detach`, is not optimised away


class _Last(NamedTuple):
    """A tensor whose axis 1 is held last."""

    array: Any


def export(module: torch.nn.Module, inputs: Inputs, setting: str = "model.module") -> Any:
    """In Core ATen's operators, for a batch of any size unless the module fixes it."""
    quiet, laws = logging.getLogger("torch"), torch.distributions.Distribution
    level, validates = quiet.level, laws._validate_args
    quiet.setLevel(logging.CRITICAL)
    laws.set_default_validate_args(False)  # which branches on values
    try:
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(action="ignore"):
            shapes: Any = torch.export.ShapesCollection()
            for leaf in torch.utils._pytree.tree_leaves(inputs):
                shapes[leaf] = {0: torch.export.Dim.AUTO}
            program = torch.export.export(module, *arguments(inputs), dynamic_shapes=shapes)
            _mark_stopped_gradients(program.graph_module)
            table = torch.export.default_decompositions()
            for op in list(table):
                if name_of(op) in _NOT_DECOMPOSED:
                    table.pop(op)
            program = program.run_decompositions(table)
            if more := torch._decomp.get_decompositions([n.target for n in _unknown(program)]):
                program = program.run_decompositions(more)
    except Exception as error:
        raise errors.InputError(
            f"{setting} cannot be traced{where(error)}: {cause(error):.120}. Its shapes and "
            "branches must not depend on values, as with .item(), x[mask] or packed sequences."
        ) from error
    finally:
        quiet.setLevel(level)
        laws.set_default_validate_args(validates)
    for node in program.graph.nodes:
        if name_of(node.target) in ("nonzero", "_local_scalar_dense", "_assert_scalar"):
            raise refusal(node, "has a shape or a number that depends on values", setting)
    for node in _unknown(program):
        raise refusal(node, f"needs the operator {node.target}, which afl_sim lacks", setting)
    return program


def arguments(inputs: Inputs) -> tuple[tuple[Any, ...], Inputs]:
    return (inputs["x"],), {name: tensor for name, tensor in inputs.items() if name != "x"}


def cause(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def passes_through_torch(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    is_inside = any(frame.filename.startswith(torch.__path__[0]) for frame in frames)
    return is_inside or "Tensor" in str(error) or "torch." in str(frames[-1].line)


def where(error: BaseException) -> str:
    """The user's line that led to an error."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = torch.__path__[0], __file__.rpartition("/")[0], "<"
    user = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f" at `{user[-1].line}` ({user[-1].filename}, line {user[-1].lineno})" if user else ""


def takes(program: Any, count: int) -> bool:
    """Whether it holds for a batch of that size."""
    size = _batch_size(program)
    if _is_free(size) and (bounds := program.range_constraints.get(size.node.expr)):
        return bool(max(count, 2) in bounds)
    return int(size) == count


def evaluate(
    program: Any, arrays: Mapping[str, Any], inputs: Inputs, is_last: bool, context: Context
) -> tuple[Any, dict[str, Any]]:
    """The outputs, and the buffers that have changed. With `is_last`, x has its channels last."""
    signature, nodes, values = program.graph_signature, list(program.graph.nodes), dict[Any, Any]()
    given = torch.utils._pytree.tree_leaves(inputs)
    given[0] = _Last(given[0]) if is_last else given[0]
    has_fixed_size = not _is_free(_batch_size(program))
    for node, spec in zip(nodes, signature.input_specs, strict=False):
        if spec.kind == InputKind.USER_INPUT:
            values[node] = given.pop(0)
        elif spec.target in arrays:
            values[node] = jnp.asarray(arrays[spec.target])
        else:
            values[node] = jnp.asarray(as_numpy(program.constants[spec.target]))
    for node in (node for node in nodes if node.op == "call_function"):
        args, options = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        local = context
        if context.real is not None and "batch_norm" in (name_of(node.target) or ""):
            axis = 0 if has_fixed_size else _batch_axis(node.args[0])
            local = dataclasses.replace(context, batch_axis=axis)
        try:
            values[node] = _call(node, list(args), dict(options), local)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            problem = f"uses {node.target} in a way that afl_sim lacks: {cause(error):.100}"
            raise refusal(node, problem) from error
    outputs, changed = [], {}
    for node, spec in zip(nodes[-1].args[0], signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(_plain(values.get(node, node)))
        elif spec.kind == OutputKind.BUFFER_MUTATION:
            changed[spec.target] = _plain(values[node])
        elif spec.kind != OutputKind.USER_INPUT_MUTATION:
            raise errors.InputError(f"model.module writes to its parameter {spec.target!r}.")
    return torch.utils._pytree.tree_unflatten(outputs, program.call_spec.out_spec), changed


def _batch_size(program: Any) -> Any:
    name = program.graph_signature.user_inputs[0]
    return next(node.meta["val"].shape[0] for node in program.graph.nodes if node.name == name)


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _batch_axis(node: Any) -> int | None:
    """Among those other than the channels', if any of them grows with the batch."""
    first, _, *others = node.meta["val"].shape
    return next((axis for axis, size in enumerate([first, *others]) if _is_free(size)), None)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().numpy().astype(_dtype(tensor), copy=False)


def _dtype(tensor: torch.Tensor) -> Any:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


def _call(node: Any, args: list[Any], options: dict[str, Any], context: Context) -> Any:
    name, stated = name_of(node.target), node.meta.get("val")
    if node.target is operator.getitem:
        if args[1] >= len(args[0]) or args[0][args[1]] is None:
            raise NotImplementedError("it takes a layer's further result, such as its mean")
        return args[0][args[1]]
    if name is None:  # arithmetic on sizes
        return node.target(*args, **options)
    if name in layers.CHANNELS_LAST:
        first = args[0].array if isinstance(args[0], _Last) else jnp.moveaxis(args[0], 1, -1)
        result = layers.CHANNELS_LAST[name](context, first, *_plain(args[1:]))
        if name.startswith("max_pool") and any(user.args[1] and user.users for user in node.users):
            result = result[0], _Last(layers.places_of_maxima(first, *args[1:]))
        return [_Last(result[0]), *result[1:]] if isinstance(result, tuple) else _Last(result)
    ranks = {arg.array.ndim for arg in args if isinstance(arg, _Last)}
    has_plain = any(jnp.ndim(arg) for arg in args if hasattr(arg, "shape"))
    is_last = name in operators.ELEMENTWISE and len(ranks) == 1 and not has_plain
    arrays = [arg.array if isinstance(arg, _Last) else arg for arg in args]
    args = arrays if is_last else _plain(args)
    if name in layers.OTHERS:
        result = layers.OTHERS[name](context, *args, **options)
    else:
        function = operators.ELEMENTWISE.get(name) or operators.OTHERS[name]
        result = function(*args, **{key: _plain(value) for key, value in options.items()})
    if isinstance(stated, torch.Tensor):  # PyTorch promotes types by other rules
        result = jnp.asarray(result).astype(_dtype(stated))
    return _Last(result) if is_last else result


def _plain(value: Any) -> Any:
    if isinstance(value, _Last):
        return jnp.moveaxis(value.array, -1, 1)
    return list(map(_plain, value)) if isinstance(value, list) else value


def name_of(target: Any) -> str | None:
    return target.overloadpacket.__name__ if hasattr(target, "overloadpacket") else None


def _unknown(program: Any) -> list[Any]:
    calls = [n for n in program.graph.nodes if isinstance(n.target, torch._ops.OperatorBase)]
    return [node for node in calls if name_of(node.target) not in _KNOWN]


def _mark_stopped_gradients(graph_module: Any) -> None:
    """At each `detach`, and after each `no_grad`. Both would vanish in the decomposition."""
    graph = graph_module.graph
    for node in list(graph.nodes):
        sets_grad = getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled"
        if node.target is torch.ops.aten.detach.default:
            node.target = _STOP_GRADIENT
        elif sets_grad and not node.args[0]:
            for result in list(node.users):
                with graph.inserting_after(result):
                    stopped = graph.call_function(_STOP_GRADIENT, (result,))
                stopped.meta = dict(result.meta)
                result.replace_all_uses_with(stopped, lambda user, stop=stopped: user is not stop)
    graph_module.recompile()


def refusal(node: Any, problem: str, setting: str = "model.module") -> errors.InputError:
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    layer = f"layer {path!r} ({str(kind).rpartition('.')[2]})" if path else "own forward"
    return errors.InputError(f"{setting}'s {layer} {problem}.")
