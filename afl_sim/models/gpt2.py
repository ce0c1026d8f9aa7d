"""GPT-2 (Radford et al. 2019) with LoRA (Hu et al. 2021), and an example of how to port a model.

Each layer is Flax's own, with an initialiser that gives the pretrained array. Dropout is left out.
"""

import dataclasses
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from afl_sim.base import errors
from afl_sim.models import hub, weights

DEFAULT_GPT2 = "distilbert/distilgpt2"
_LORA_ALPHA = 8
_ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    config: dict[str, Any]
    arrays: dict[str, jax.Array]

    def __getitem__(self, name: str) -> jax.Array:
        if name not in self.arrays:
            raise errors.InputError(f"model.pretrained has no array {name!r}, as GPT-2 would.")
        return self.arrays[name]


def load_gpt2(source: str | os.PathLike[str] = DEFAULT_GPT2) -> Pretrained:
    """The settings and weights of `source`: a name on Hugging Face, or a folder in its layout."""
    config = hub.read_config(source)
    for name, value in _ARCHITECTURE.items():
        if config.get(name, value) != value:
            raise errors.InputError(f"{source} has {name}={config[name]}, and gpt2 needs {value}.")
    found = weights.load(hub.find(source, "model.safetensors"))
    arrays = {k.removeprefix("transformer."): x.astype(jnp.float32) for k, x in found.items()}
    return Pretrained(config, arrays)


class GPT2(nnx.Module):
    """Gives the next token's logits at each position.

    Args:
        pretrained: from `load_gpt2`.
        rngs: for the adapters' initial values.
        lora_rank: of adapters on each attention's queries, keys and values. At first they add 0.
    """

    def __init__(
        self, pretrained: Pretrained, rngs: nnx.Rngs, lora_rank: int | None = None
    ) -> None:
        self.tokens, self.positions = (nnx.Param(pretrained[f"{n}.weight"]) for n in ("wte", "wpe"))
        names = (f"h.{index}" for index in range(pretrained.config.get("n_layer", 12)))
        self.blocks = nnx.List([_Block(pretrained, name, lora_rank, rngs) for name in names])
        self.norm = _norm(pretrained, "ln_f", rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        if ids.ndim != 2 or ids.shape[1] > len(self.positions):
            raise errors.InputError(
                f"gpt2 takes up to {len(self.positions):,} ids, not the shape {ids.shape[1:]}."
            )
        x = self.tokens[...][ids] + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return jnp.inner(self.norm(x), self.tokens[...])


class _Block(nnx.Module):
    def __init__(self, pretrained: Pretrained, name: str, rank: int | None, rngs: nnx.Rngs) -> None:
        self.heads, self.lora_scale = pretrained.config.get("n_head", 12), _LORA_ALPHA / (rank or 1)
        self.attention_norm = _norm(pretrained, f"{name}.ln_1", rngs)
        self.attention_in = _linear(pretrained, f"{name}.attn.c_attn", rngs)
        self.attention_out = _linear(pretrained, f"{name}.attn.c_proj", rngs)
        self.mlp_norm = _norm(pretrained, f"{name}.ln_2", rngs)
        self.mlp_in = _linear(pretrained, f"{name}.mlp.c_fc", rngs)
        self.mlp_out = _linear(pretrained, f"{name}.mlp.c_proj", rngs)
        width = self.attention_in.in_features
        self.lora = nnx.LoRA(width, rank, 3 * width, rngs=rngs) if rank else None

    def __call__(self, x: jax.Array) -> jax.Array:
        inputs = self.attention_norm(x)
        mixed = self.attention_in(inputs)
        mixed += self.lora_scale * self.lora(inputs) if self.lora else 0
        parts = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(mixed, 3, -1))
        attended = jax.nn.dot_product_attention(*parts, is_causal=True)
        x = x + self.attention_out(attended.reshape(x.shape))
        return x + self.mlp_out(nnx.gelu(self.mlp_in(self.mlp_norm(x)), approximate=True))


def _linear(pretrained: Pretrained, name: str, rngs: nnx.Rngs) -> nnx.Linear:
    kernel, bias = pretrained[f"{name}.weight"], pretrained[f"{name}.bias"]
    return nnx.Linear(
        *kernel.shape, kernel_init=_giving(kernel), bias_init=_giving(bias), rngs=rngs
    )


def _norm(pretrained: Pretrained, name: str, rngs: nnx.Rngs) -> nnx.LayerNorm:
    scale, bias = pretrained[f"{name}.weight"], pretrained[f"{name}.bias"]
    epsilon = pretrained.config.get("layer_norm_epsilon", 1e-5)
    initial = {"scale_init": _giving(scale), "bias_init": _giving(bias)}
    return nnx.LayerNorm(len(scale), epsilon=epsilon, rngs=rngs, **initial)


def _giving(array: jax.Array) -> Any:
    return lambda key, shape, dtype: array


def as_peft(adapters: weights.Named, source: str) -> tuple[dict[str, Any], weights.Named]:
    """The settings and arrays of the files from which PEFT loads these adapters."""
    arrays = {}
    for name, array in adapters.items():
        if not (match := re.fullmatch(r"blocks/(\d+)/lora/lora_([ab])", name)):
            raise errors.InputError(f"The run trained {name!r}, which is no adapter for PEFT.")
        layer = f"base_model.model.transformer.h.{match[1]}.attn.c_attn"
        arrays[f"{layer}.lora_{match[2].upper()}.weight"] = array.T
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source,
        "r": adapters["blocks/0/lora/lora_a"].shape[1],
        "lora_alpha": _LORA_ALPHA,
        "target_modules": ["c_attn"],
        "fan_in_fan_out": True,
    }
    return settings, arrays
