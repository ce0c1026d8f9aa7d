"""A model's arrays by their paths, as files and run folders hold them."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afl_sim.base import errors, tables
from afl_sim.base.records import Tree, is_key, names_of, to_host

Named = dict[str, Any]


def by_name(params: Tree, stats: Tree) -> Named:
    """Such as `head/kernel`. Statistics get `stats/` in front if a parameter has their name."""
    names = [name or "params" for name in names_of(params)]
    others = [name or "stats" for name in names_of(stats)]
    if set(names) & set(others):
        others = [f"stats/{name}" for name in others]
    return dict(zip([*names, *others], jax.tree.leaves((params, stats)), strict=True))


def filled(
    model: tuple[Tree, Tree], arrays: Mapping[str, Any], source: object
) -> tuple[Tree, Tree]:
    """The model with those arrays in their places. Each must have one."""
    named = by_name(*model)
    for name, array in arrays.items():
        if name not in named:
            hint = errors.suggestion(name, named) or f" It has {', '.join(named):.200}."
            raise errors.InputError(f"{source} has {name!r}, which this model lacks.{hint}")
        like = named[name]
        array = jax.random.wrap_key_data(array) if is_key(like) and not is_key(array) else array
        if np.shape(array) != np.shape(like) and np.size(like):
            raise errors.InputError(
                f"{source} has {name!r} in the shape {np.shape(array)}, and this model in "
                f"{np.shape(like)}."
            )
        named[name] = jnp.asarray(array, like.dtype) if np.size(like) else like
    return jax.tree.unflatten(jax.tree.structure(model), list(named.values()))


def digests(arrays: Mapping[str, Any] | None) -> dict[str, str]:
    return {
        name: hashlib.sha256(to_host(x).tobytes()).hexdigest()[:32]
        for name, x in (arrays or {}).items()
    }


def check_frozen(expected: Mapping[str, str], arrays: Mapping[str, Any], source: object) -> None:
    """Trained parameters mean nothing beside other frozen ones than they were trained with."""
    found = digests({name: arrays[name] for name in expected if name in arrays})
    if odd := [name for name, digest in expected.items() if found.get(name) != digest]:
        raise errors.InputError(
            f"{source} was trained beside a frozen {odd[0]!r}, which it does not hold and which "
            "differs here. Use the seed and the initial weights that it had."
        )


def read_metadata(path: tables.Path) -> dict[str, str]:
    from safetensors import safe_open

    with errors.reading(path, "a .safetensors file"), safe_open(path, "numpy") as file:
        return file.metadata() or {}


def load(path: tables.Path) -> Named:
    from safetensors.flax import load_file

    with errors.reading(path, "a .safetensors file"):
        return load_file(path)


def save(arrays: Mapping[str, Any], path: tables.Path, metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file({name: to_host(x).copy() for name, x in arrays.items()}, path, metadata)
    except (OSError, SafetensorError) as error:
        raise errors.InputError(f"{path}: cannot be written: {error}.") from error
