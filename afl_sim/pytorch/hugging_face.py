"""Pretrained models of `transformers`, with LoRA through PEFT."""

import pathlib
from collections.abc import Mapping
from typing import Any

import peft
import torch

from afl_sim.base import errors
from afl_sim.pytorch import processors
from afl_sim.pytorch.modules import Converted
from afl_sim.pytorch.seeds import seeded

_KINDS = {  # the model's class, and PEFT's name for its task
    "tokens": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "text": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "images": ("AutoModelForImageClassification", None),
}
_SAVED_BY_PEFT = ("classifier", "score")  # in each classifier of texts


class _OnTokens(torch.nn.Module):
    """The padding comes last, and so needs no mask."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids).logits


class _OnTexts(torch.nn.Module):
    """Takes ids that end in -1, and pads them as the tokenizer does."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self._pads_left, one = model, tokenizer.padding_side == "left", tokenizer("a")
        pairs = zip(one.input_ids, one.get("token_type_ids", ()), strict=False)
        self._types = {token: kind for token, kind in pairs if kind}

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if self._pads_left:
            places = torch.arange(ids.shape[1]) + (ids >= 0).sum(1, keepdim=True)
            ids = ids.gather(1, places % ids.shape[1])
        filled = torch.where(ids < 0, self.model.config.pad_token_id, ids)
        if self.model.config.is_encoder_decoder:
            return self._at_the_end(filled, (ids >= 0).long())
        types = sum(kind * (ids == token) for token, kind in self._types.items())
        further = {"token_type_ids": types} if self._types else {}
        return self.model(input_ids=filled, attention_mask=(ids >= 0).long(), **further).logits

    def _at_the_end(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """BART and T5 pick the last end token with a mask, whose size no graph can know."""
        base = getattr(self.model, "get_base_model", lambda: self.model)()
        shifted = base._shift_right(ids) if hasattr(base, "_shift_right") else None
        states = base.base_model(ids, attention_mask=mask, decoder_input_ids=shifted)[0]
        ends = ((ids == base.config.eos_token_id) * torch.arange(ids.shape[1])).argmax(1)
        return base.classification_head(states[torch.arange(ids.shape[0]), ends])


class _OnImages(torch.nn.Module):
    """Takes values from 0 to 1, in colour or grey."""

    def __init__(self, model: Any, matrix: Any, shift: Any) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("matrix", torch.tensor(matrix.T)[..., None, None], persistent=False)
        self.register_buffer("shift", torch.tensor(shift)[:, None, None], persistent=False)

    def forward(self, images: Any) -> torch.Tensor:
        return self.model(pixel_values=(images[:, None] * self.matrix).sum(2) + self.shift).logits


class Pretrained(Converted):
    takes_raw_inputs = True  # through its tokenizer or processor

    def restored(self, arrays: Mapping[str, Any]) -> Any:
        """The model of `transformers` or PEFT itself."""
        return super().restored(arrays).model


def load(source: str, facts: Mapping[str, Any], rank: int | None, seed: int) -> Pretrained:
    """The `purpose` is `tokens` to predict the next ones, or `text` or `images` to classify."""
    (name, task), classes = _KINDS[facts["purpose"]], facts["classes"]
    options: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager"}
    options["config"] = settings = processors.load("AutoConfig", source)
    earlier = [settings.id2label[place] for place in sorted(settings.id2label)]
    if classes:
        options["ignore_mismatched_sizes"], settings.id2label = True, dict(enumerate(classes))
        settings.label2id = {label: place for place, label in enumerate(classes)}
    if hasattr(settings, "num_local_experts"):
        options["experts_implementation"] = "batched_mm"  # whose shapes depend on no values
    with seeded(seed), processors.quiet():
        model, report = processors.load(name, source, output_loading_info=True, **options)
        model.config.use_cache = False
        new = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
        whole = {name.rpartition(".")[0] for name in new}
        if facts.get("own_head"):  # which a run of format 3 has not
            whole = _with_head_for_classes(model, whole, earlier, classes, task)
        model = _with_adapters(model.train(), task, rank, whole) if rank else model.train()
    if facts["purpose"] == "images":
        return Pretrained(_OnImages(model, *processors.Images(source).colour_map))
    if facts["purpose"] == "tokens":
        return Pretrained(_OnTokens(model))
    texts = processors.Texts(source)
    if model.config.pad_token_id is None:
        model.config.pad_token_id = texts.end
    return Pretrained(_OnTexts(model, texts.tokenizer))


def save_adapters(model: Any, source: str, purpose: str, folder: pathlib.Path) -> None:
    """With the settings and the tokenizer or processor that give the run's results."""
    with processors.quiet():
        model.save_pretrained(folder)
        model.config.save_pretrained(folder)
        kind = "AutoImageProcessor" if purpose == "images" else "AutoTokenizer"
        processor = processors.load(kind, source)
        if purpose == "text":
            processor.pad_token_id = model.config.pad_token_id
        processor.save_pretrained(folder)


def _with_head_for_classes(
    model: Any, new: set[str], earlier: list[str], classes: list[str], task: str | None
) -> set[str]:
    """A trained head's rows go by their classes' names, or it is new. Gives what trains whole."""
    linear = [pair for pair in model.named_modules() if isinstance(pair[1], torch.nn.Linear)]
    name, last = [(name, part) for name, part in linear if part.out_features == len(classes)][-1]
    if name not in new:
        known = [label.lower().removeprefix("label_") for label in earlier]
        ours = [label.lower().removeprefix("label_") for label in classes]
        if sorted(known) == sorted(ours):
            for param in last.parameters():
                param.data = param.data[list(map(known.index, ours))]
        else:
            last.reset_parameters()
    outer = {path: path.partition(".")[0] for path in (*new, name)}
    return {top if task and top in _SAVED_BY_PEFT else path for path, top in outer.items()}


def _with_adapters(model: Any, task: str | None, rank: int, whole: set[str]) -> Any:
    """On PEFT's choice of layers. The `whole` ones are trained as they are, and saved too."""
    for part in model.modules():
        if hasattr(part, "running_mean"):  # an adapter's file has no place for those
            part.eval()
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    layers = usual.get(model.config.model_type, "all-linear")
    settings = peft.LoraConfig(
        task_type=task, r=rank, target_modules=layers, modules_to_save=sorted(whole) or None
    )
    try:
        return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise errors.ArgumentError("lora_rank", f"fits no layer of this model: {error}") from error
