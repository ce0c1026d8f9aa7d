"""From a config to its model: a bundled one, the user's, or a pretrained one."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen, nnx

from afl_sim.base import errors
from afl_sim.experiment.settings.config import Config
from afl_sim.experiment.settings.datasets import pretrained_source
from afl_sim.experiment.settings.sections import MODELS, ModelConfig
from afl_sim.models import modes, sequences
from afl_sim.models.flax_tasks import takes_width
from afl_sim.models.gpt2 import GPT2, load_gpt2

BUILT = (nnx.Module, linen.Module, modes.Foreign)


def torch_seed(config: Config) -> int | None:
    """None where PyTorch draws nothing, so that all seeds share a task."""
    model = config.model
    is_made = model.module and not isinstance(model.module, BUILT) and "torch" in sys.modules
    if model.name != "transformers" and not is_made:
        return None
    return config.seed if model.torch_seed is None else model.torch_seed


def chosen(config: Config, facts: Mapping[str, Any]) -> ModelConfig:
    """A copy with what follows from a bundled model's settings, and from the kind of input."""
    model, kind, seed = copy.copy(config.model), facts["kind"], torch_seed(config)
    if model.module and seed is not None:
        model.module = _maybe_torch(model.module, config, facts["has_channels"], seed)
    elif model.name == "transformers" and (source := pretrained_source(model)):
        from afl_sim import pytorch

        pytorch.require("transformers", "peft")
        from afl_sim.pytorch import hugging_face

        model.module = hugging_face.load(source, facts, model.lora_rank, seed or 0)
    if model.module or model.task:
        return model
    if kind == "text" and model.name not in ("logreg", "mlp", "lstm", "transformer"):
        raise errors.InputError(
            f"Texts with labels need model.name=logreg, mlp, lstm or transformer, not "
            f"{model.name}. To predict next tokens instead, set data.label_column=None."
        )
    if source := pretrained_source(model):
        weights, rank = load_gpt2(source), model.lora_rank
        model.module = lambda shape, outputs, rngs: GPT2(weights, rngs, rank)
        model.trainable = nnx.LoRAParam if rank and model.trainable is None else model.trainable
    elif model.name == "lstm":
        model.module = sequences.SummaryLSTM if kind else MODELS["lstm"]
    elif model.name == "transformer":
        model.module = functools.partial(MODELS["transformer"], classifies=kind == "text")
    elif kind == "text":
        model.module = functools.partial(sequences.OnNgrams, MODELS[model.name])
    return model


class _Maker:
    """Stands for a function that may make a PyTorch module, which only a call can tell."""

    def __init__(self, function: Any, convert: Callable[[Any], Any], seed: int) -> None:
        self.function, self._convert, self._seed = function, convert, seed
        self.converted = functools.cache(self._converted)

    def of_width(self, width: float) -> "_Maker":
        return _Maker(functools.partial(self.function, width=width), self._convert, self._seed)

    def _converted(self, shape: tuple[int, ...], outputs: int) -> Any:
        from afl_sim.pytorch.seeds import seeded

        parameters = inspect.signature(self.function).parameters
        kinds = [p.kind for p in parameters.values() if p.name != "width" or p.default is p.empty]
        made, count = [], 2 if kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * 2 else 3
        count *= not _needs_no_arguments(self.function)
        with seeded(self._seed):
            jax.eval_shape(
                lambda: made.append(self.function(*(shape, outputs, nnx.Rngs(0))[:count]))
            )
        return self._convert(made[0]) if modes.is_torch(made[0]) else None


def makes_narrow_torch(model: ModelConfig) -> bool:
    return isinstance(model.module, _Maker) and takes_width(model.module.function)


def narrow_torch(model: ModelConfig, width: float) -> ModelConfig:
    narrow = copy.copy(model)
    narrow.module = model.module.of_width(width)
    return narrow


def _needs_no_arguments(function: Any) -> bool:
    """One that passes any arguments on may still need them."""
    parameters = inspect.signature(function).parameters.values()
    return all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters)


def _maybe_torch(module: Any, config: Config, has_channels: bool, seed: int) -> Any:
    from afl_sim.pytorch.modules import Converted
    from afl_sim.pytorch.seeds import seeded

    convert = functools.partial(Converted, has_channels=has_channels, seed=seed)
    if modes.is_torch(module):
        return convert(config._redraw(module, seed) if config._redraw else module)
    if isinstance(module, type) and not modes.is_torch_class(module):
        return module
    if _needs_no_arguments(module) and (isinstance(module, type) or not takes_width(module)):
        with seeded(seed):
            return convert(made) if modes.is_torch(made := module()) else module
    if isinstance(module, type):
        raise errors.InputError(f"model.module takes a PyTorch module as {module.__name__}(...).")
    return _Maker(module, convert, seed)


def sized(model: ModelConfig, shape: tuple[int, ...], outputs: int) -> Any:
    """As `flax_task` takes it."""
    module = model.module or MODELS[model.name]
    if isinstance(module, _Maker):
        module = module.converted(shape, outputs) or module.function
    if isinstance(module, BUILT):
        return module
    if isinstance(module, type) and issubclass(module, linen.Module):
        raise errors.InputError(f"model.module takes a Linen module as {module.__name__}(...).")
    if not model.normalize and "normalize" in inspect.signature(module.__init__).parameters:
        module = functools.partial(module, normalize=False)
    return functools.partial(module, shape, outputs)
