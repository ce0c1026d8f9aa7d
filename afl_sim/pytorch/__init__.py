"""PyTorch modules and Hugging Face models as JAX functions. Only this folder imports torch."""

import importlib.util

from afl_sim.base import errors


def require(*names: str) -> None:
    if not all(map(importlib.util.find_spec, names)):
        raise errors.InputError("PyTorch and Hugging Face models need: pip install '.[torch]'")


require("torch")
