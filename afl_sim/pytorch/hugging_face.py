"""Pretrained models of `transformers`, with LoRA through PEFT."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from afl_sim import pytorch
from afl_sim.base import errors
from afl_sim.models import hub
from afl_sim.pytorch.modules import Converted, seeded

pytorch.require("transformers", "peft")

import peft  # noqa: E402
import transformers  # noqa: E402

_KINDS = {  # the model's class, and PEFT's name for its task
    "tokens": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "text": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "images": ("AutoModelForImageClassification", None),
}


class _OnIds(torch.nn.Module):
    """A text with a label is padded with -1. Other padding comes last, and so needs no mask."""

    def __init__(self, model: Any, is_masked: bool) -> None:
        super().__init__()
        self.model, self._is_masked = model, is_masked

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if not self._is_masked:
            return self.model(input_ids=ids).logits
        filled = torch.where(ids < 0, self.model.config.pad_token_id, ids)
        return self.model(input_ids=filled, attention_mask=(ids >= 0).long()).logits


class _OnImages(torch.nn.Module):
    """Takes values from 0 to 1, in colour or grey."""

    def __init__(self, model: Any, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, normalises = model, settings.get("do_normalize", True)
        for name, neutral in (("image_mean", 0.0), ("image_std", 1.0)):
            values = torch.tensor(settings.get(name, neutral) if normalises else neutral)
            self.register_buffer(name, values.reshape(-1, 1, 1), persistent=False)

    def forward(self, images: Any) -> torch.Tensor:
        return self.model(pixel_values=(images - self.image_mean) / self.image_std).logits


class Pretrained(Converted):
    def restored(self, arrays: Mapping[str, Any]) -> Any:
        """The model of `transformers` or PEFT itself."""
        return super().restored(arrays).model


def load(source: str, kind: str, classes: list[str], rank: int | None) -> Pretrained:
    """`kind` is `tokens` to predict the next ones, or else `text` or `images` to classify."""
    (name, task), source = _KINDS[kind], os.path.expanduser(source)
    hub.read_config(source)  # which says in one line if it is not to be had
    options: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
    if kind != "tokens":
        options |= {"id2label": dict(enumerate(classes)), "ignore_mismatched_sizes": True}
        options["label2id"] = {label: place for place, label in enumerate(classes)}
    with seeded(), _quiet():
        try:
            model, report = getattr(transformers, name).from_pretrained(
                source, output_loading_info=True, **options
            )
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise errors.InputError(
                f"model.pretrained={source} is no {name}: {cause:.200}"
            ) from error
        model.config.use_cache = False
        if kind == "text" and model.config.pad_token_id is None:
            model.config.pad_token_id = hub.Tokenizer(source).end
        new = [*report["missing_keys"], *(own[0] for own in report["mismatched_keys"])]
        model = _with_adapters(model.train(), task, rank, new) if rank else model.train()
    if kind == "images":
        return Pretrained(_OnImages(model, hub.read_config(source, "preprocessor_config.json")))
    return Pretrained(_OnIds(model, is_masked=kind == "text"))


def _with_adapters(model: Any, task: str | None, rank: int, new: list[str]) -> Any:
    """On PEFT's choice of layers. Layers that the source lacks are trained whole, and saved too."""
    for part in model.modules():
        if hasattr(part, "running_mean"):  # an adapter's file has no place for those
            part.eval()
    whole = sorted({name.rpartition(".")[0] for name in new}) or None
    is_listed = (
        model.config.model_type in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    )
    layers = None if is_listed else "all-linear"
    settings = peft.LoraConfig(task_type=task, r=rank, target_modules=layers, modules_to_save=whole)
    try:
        return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise errors.ArgumentError("lora_rank", f"fits no layer of this model: {error}") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logs, had_bars = transformers.logging, transformers.logging.is_progress_bar_enabled()
    level = logs.get_verbosity()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()
