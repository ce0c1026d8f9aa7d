"""Core ATen's operators on tensors in JAX, under their names and with their arguments."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Operator = Callable[..., Any]

_AS_IN_NUMPY = (
    "acos acosh angle asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor "
    "ceil cos cosh exp expm1 floor floor_divide fmod isinf isnan log log10 log1p log2 logical_and "
    "logical_not logical_or logical_xor maximum minimum pow reciprocal remainder round sign sin "
    "sinh sqrt tan tanh trunc where"
)
_AS_IN_PYTHON = ("eq", "ne", "ge", "gt", "le", "lt", "neg", "mul")
# A Fourier transform's `scaling` divides by 1, by the root of the size, or by the size.
_NORMS = ("backward", "ortho", "forward")


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """Unlike `jnp.clip`, it passes the whole gradient at a bound."""
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return a // b
    return jnp.trunc(a / b) if rounding_mode else a / b


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


def _abs(x: Any) -> Any:
    """Its gradient at 0 is 0."""
    return jnp.abs(x) if jnp.iscomplexobj(x) else x * jnp.sign(x)


def _same(x: Any, *_: Any, **__: Any) -> Any:
    return x  # in the type that the graph states


# Each of these treats every position alike, and so works in any layout.
ELEMENTWISE: dict[str, Operator] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(operator, name) for name in _AS_IN_PYTHON},
    **dict.fromkeys(["alias", "clone", "_to_copy", "lift_fresh_copy"], _same),
    "abs": _abs,
    "_conj": jnp.conj,
    "add": lambda a, b, alpha=1: jnp.add(a, b if alpha == 1 else alpha * b),
    "clamp": _clamp,
    "detach_copy": jax.lax.stop_gradient,
    "div": _div,
    "elu": _elu,
    "erf": jax.scipy.special.erf,
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    "relu": jax.nn.relu,
    "rsqrt": lambda x: jax.lax.rsqrt(x * 1.0),
    "sigmoid": jax.nn.sigmoid,
    "sub": lambda a, b, alpha=1: jnp.subtract(a, b if alpha == 1 else alpha * b),
}


def _axes(dim: Any) -> tuple[int, ...] | None:
    return (dim,) if isinstance(dim, int) else tuple(dim or ()) or None


def _reduction(function: Operator) -> Operator:
    return lambda x, dim=None, keepdim=False, **_: function(x, _axes(dim), keepdims=keepdim)


def _extreme(find: Operator, whole: Operator) -> Operator:
    def extreme(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return whole(x)
        places = find(x, dim, keepdims=True)
        found = jnp.take_along_axis(x, places, dim), places
        return found if keepdim else tuple(part.squeeze(dim) for part in found)

    return extreme


def _var(x: Any, dim: Any = None, *, correction: Any = 1, keepdim: bool = False) -> Any:
    return x.var(_axes(dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def _norm(x: Any, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    sizes, options = _abs(x), {"axis": _axes(dim), "keepdims": keepdim}
    if math.isinf(order):
        return sizes.max(**options) if order > 0 else sizes.min(**options)
    total = (sizes**order).sum(**options)
    return jnp.where(total > 0, total, 1) ** (1 / order) * (total > 0)  # with a gradient at 0


def _along(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * (dim % x.ndim), index


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return _along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))


def _indices(given: list[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in given)


def _index_put(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    if len(indices) == 1 and indices[0].dtype == bool and values.size == 1:
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return jnp.where(mask, x + values if accumulate else values, x)
    places = x.at[_indices(indices)]
    return places.add(values) if accumulate else places.set(values)


def _grid(dim: int, index: Any) -> tuple[Any, ...]:
    """The places that `gather` and `scatter` mean."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


def _like(values: Any, index: Any) -> Any:
    return values[tuple(map(slice, index.shape))] if jnp.ndim(values) else values


def _sort(x: Any, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    return tuple(part[_slice(x, dim, 0, k)] for part in _sort(x, dim, largest))


def _expand(x: Any, shape: list[int], implicit: bool = False) -> Any:
    old = [1] * (len(shape) - x.ndim) + list(x.shape)
    return jnp.broadcast_to(x, [a if b == -1 else b for a, b in zip(old, shape, strict=True)])


def _pad(x: Any, pad: list[int], value: Any = 0, mode: str | None = None) -> Any:
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    if mode:
        return jnp.pad(x, widths, mode)
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), [(*pair, 0) for pair in widths])


def _embedding(table: Any, ids: Any, padding: int = -1, *_: Any) -> Any:
    rows = table[ids]
    is_padding = (ids == padding)[..., None]
    return rows if padding < 0 else jnp.where(is_padding, jax.lax.stop_gradient(rows), rows)


def _embedding_bag(table: Any, ids: Any, offsets: Any, *rest: Any) -> Any:
    _, mode, _, weights, has_end, padding = rest + (False, 0, False, None, False, -1)[len(rest) :]
    count, rows = len(offsets) - has_end, table[ids] * (1 if weights is None else weights[:, None])
    bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), side="right") - 1
    bags = jnp.where(ids == padding, count, bags)
    sizes = jnp.bincount(bags, length=count)[:, None]
    if mode == 2:
        return (jnp.where(sizes > 0, jax.ops.segment_max(rows, bags, count), 0),)
    return (jax.ops.segment_sum(rows, bags, count) / (jnp.maximum(sizes, 1) if mode else 1),)


def _median(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two in the middle."""
    if dim is None:
        return jnp.sort(x, None)[(x.size - 1) // 2]
    middle = (x.shape[dim] - 1) // 2
    place = jnp.array([middle] if keepdim else middle)
    return tuple(jnp.take(part, place, dim) for part in _sort(x, dim))


def _scatter_reduce(
    x: Any, dim: int, index: Any, values: Any, how: str, include_self: bool = True
) -> Any:
    methods = {"amax": ("max", -jnp.inf), "amin": ("min", jnp.inf), "prod": ("mul", 1)}
    method, neutral = methods.get(how, ("add", 0))
    places = _grid(dim, index)
    counts = jnp.zeros(x.shape, int).at[places].add(1)
    start = x if include_self else jnp.where(counts > 0, neutral, x)
    found = getattr(start.at[places], method)(_like(values, index))
    return found / jnp.maximum(counts + include_self, 1) if how == "mean" else found


def _histc(x: Any, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    return jnp.histogram(x, bins, None if low == high else (low, high))[0]


def _solve(a: Any, b: Any, left: bool = True) -> Any:
    if not left:
        return _solve(a.mT, b.mT).mT
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    return jnp.linalg.solve(a, b[..., None])[..., 0] if is_vector else jnp.linalg.solve(a, b)


def _fourier(x: Any, dims: Any, scaling: int, is_forward: bool) -> Any:
    if is_forward:
        return jnp.fft.fftn(x, axes=dims, norm=_NORMS[scaling])
    return jnp.fft.ifftn(x, axes=dims, norm=_NORMS[2 - scaling])


def _real_fourier(x: Any, dims: Any, scaling: int, is_half: bool) -> Any:
    return (jnp.fft.rfftn if is_half else jnp.fft.fftn)(x, axes=dims, norm=_NORMS[scaling])


def _inverse_real_fourier(x: Any, dims: Any, scaling: int, last: int) -> Any:
    return jnp.fft.irfftn(x, [*(x.shape[d] for d in dims[:-1]), last], dims, _NORMS[2 - scaling])


def _cat(parts: list[Any], dim: int = 0) -> Any:
    return jnp.concatenate([part for part in parts if part.shape != (0,)] or parts, dim)


def _as_strided(x: Any, shape: list[int], strides: list[int], offset: int | None = None) -> Any:
    steps = zip(jnp.indices(shape, sparse=True), strides, strict=True)
    return x.ravel()[sum(place * stride for place, stride in steps) + (offset or 0)]


OTHERS: dict[str, Operator] = {
    **{name: _reduction(getattr(jnp, name)) for name in "all amax amin any mean prod sum".split()},  # noqa: SIM905
    **{f"reflection_pad{n}d": functools.partial(_pad, mode="reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": functools.partial(_pad, mode="edge") for n in (1, 2, 3)},
    **dict.fromkeys(["mm", "bmm"], jnp.matmul),
    **dict.fromkeys(["view", "_unsafe_view"], jnp.reshape),
    **dict.fromkeys(["_assert_async", "_assert_tensor_metadata"], lambda *_, **__: None),
    **dict.fromkeys(["_embedding_bag", "_embedding_bag_forward_only"], _embedding_bag),
    "_cdist_forward": lambda a, b, p, _=None: _norm(a[..., None, :] - b[..., None, :, :], p, -1),
    "_fft_c2c": _fourier,
    "_fft_c2r": _inverse_real_fourier,
    "_fft_r2c": _real_fourier,
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "addmm": lambda bias, a, b, beta=1, alpha=1: beta * bias + alpha * (a @ b),
    "arange": lambda *bounds, **_: jnp.arange(*bounds),
    "argmax": lambda x, dim=None, keepdim=False: x.argmax(dim, keepdims=keepdim),
    "argmin": lambda x, dim=None, keepdim=False: x.argmin(dim, keepdims=keepdim),
    "as_strided": _as_strided,
    "bilinear": lambda a, b, weight, bias=0: jnp.einsum("...i,oij,...j->...o", a, weight, b) + bias,
    "bucketize": lambda x, bounds, right=False, **_: jnp.searchsorted(
        bounds, x, "right" if right else "left"
    ),
    "cat": _cat,
    "constant_pad_nd": _pad,
    "copy": lambda x, source, *_: jnp.broadcast_to(source, x.shape),
    "cumsum": lambda x, dim, **_: jnp.cumsum(x, dim),
    "diagonal": jnp.diagonal,
    "embedding": _embedding,
    "empty": lambda shape, **_: jnp.zeros(shape),
    "empty_permuted": lambda shape, *_, **__: jnp.zeros(shape),
    "expand": _expand,
    "flip": lambda x, dims: jnp.flip(x, tuple(dims)),
    "full": lambda shape, value, **_: jnp.full(shape, value),
    "full_like": lambda x, value, **_: jnp.full(x.shape, value),
    "gather": lambda x, dim, index, **_: x[_grid(dim, index)],
    "histc": _histc,
    "index": lambda x, indices: x[_indices(indices)],
    "index_put": _index_put,
    "index_select": lambda x, dim, index: jnp.take(x, index.reshape(-1), dim),
    "linalg_solve": _solve,
    "linalg_vector_norm": _norm,
    "max": _extreme(jnp.argmax, jnp.max),
    "median": _median,
    "min": _extreme(jnp.argmin, jnp.min),
    "permute": jnp.transpose,
    "repeat": jnp.tile,
    "scalar_tensor": lambda value, **_: jnp.asarray(value),
    "scatter": lambda x, dim, index, values: x.at[_grid(dim, index)].set(_like(values, index)),
    "scatter_add": lambda x, dim, index, values: x.at[_grid(dim, index)].add(_like(values, index)),
    "scatter_reduce": _scatter_reduce,
    "select": lambda x, dim, index: x[_along(x, dim, index)],
    "select_scatter": lambda x, values, dim, index: x.at[_along(x, dim, index)].set(values),
    "slice": lambda x, *bounds: x[_slice(x, *bounds)],
    "slice_scatter": lambda x, values, *bounds: x.at[_slice(x, *bounds)].set(values),
    "sort": _sort,
    "split_with_sizes": lambda x, sizes, dim=0: jax.lax.split(x, sizes, dim % x.ndim),
    "squeeze": lambda x, dim: x.squeeze(tuple(d for d in _axes(dim) or () if x.shape[d] == 1)),
    "sym_numel": jnp.size,
    "sym_size": lambda x, dim: x.shape[dim],
    "topk": _topk,
    "unsqueeze": jnp.expand_dims,
    "var": _var,
    "var_mean": lambda x, dim=None, **options: (
        _var(x, dim, **options),
        _reduction(jnp.mean)(x, dim, **options),
    ),
    "view_as_complex": lambda x: jax.lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
}
