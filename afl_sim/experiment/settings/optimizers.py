"""PyTorch's optimizers, under the names of their equals in optax."""

from typing import Any

from afl_sim.base import errors

ADAMW_DECAY = 0.01
_EQUAL = ("sgd", "adam", "adamw")
_AKIN = ("adagrad", "nadam", "rmsprop")  # whose constants differ


def _kind(optimizer: Any) -> type | None:
    unwrapped = getattr(optimizer, "func", optimizer)
    kind = unwrapped if isinstance(unwrapped, type) else type(unwrapped)
    return kind if any(k.__module__.startswith("torch.optim") for k in kind.__mro__) else None


OF_PYTORCH = errors.Accepts("torch.optim.AdamW", lambda v: _kind(v) is not None)


def by_name(optimizer: Any) -> Any:
    if not (kind := _kind(optimizer)):
        return optimizer
    name = kind.__name__.lower()
    if optimizer is kind and name in _EQUAL and kind.__module__.startswith("torch.optim"):
        return name
    ours = repr(name) if name in (*_EQUAL, *_AKIN) else "an optimizer of optax's"
    raise errors.InputError(
        f"client.optimizer: in place of this {kind.__name__} of PyTorch's, give {ours}, with "
        "client.learning_rate, client.weight_decay and client.momentum. For other constants, give "
        "a function such as lambda rate: optax.adamw(rate, b2=0.95, weight_decay=0.01)."
    )
