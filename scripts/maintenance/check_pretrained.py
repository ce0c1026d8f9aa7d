#!/usr/bin/env python3
"""Exports a run of a pretrained model, and compares its last test loss with PyTorch's for that.

usage: check_pretrained.py RUN_FOLDER. Needs the extra `torch`, and the run's data.
"""

import pathlib
import sys
import tempfile

import peft
import torch
import transformers
from safetensors.torch import load_file

import afl_sim as afl


def loss_in_pytorch(run: afl.Run, test: dict, folder: pathlib.Path) -> float:
    """From the exported files and the source alone."""
    source, x, y = run.config.model.pretrained, torch.tensor(test["x"]), torch.tensor(test["y"])
    kind = "ImageClassification" if x.ndim == 4 else "SequenceClassification"
    options = {"num_labels": len(run.class_names or ()), "ignore_mismatched_sizes": True}
    kind, options = ("CausalLM", {}) if y.ndim == 2 else (kind, options)
    load = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
    model = load(source, dtype=torch.float32, **options)
    if run.config.model.lora_rank:
        run.export(folder, format="peft")
        model = peft.PeftModel.from_pretrained(model, folder)
    else:
        run.export(folder / "own.safetensors")
        arrays = load_file(folder / "own.safetensors")
        model.load_state_dict(
            {k.removeprefix("model."): v for k, v in arrays.items()}, strict=False
        )
    inputs = {"input_ids": x.clamp(min=0).long(), "attention_mask": (x >= 0).long()}
    if x.ndim == 4:
        own, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
        scaled = (x / 255 - torch.tensor(own["image_mean"])) / torch.tensor(own["image_std"])
        inputs = {"pixel_values": scaled.permute(0, 3, 1, 2)}
    with torch.no_grad():
        logits = model.eval()(**inputs).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten().long()).item()


if __name__ == "__main__":
    stored = afl.load_run(sys.argv[1])
    with tempfile.TemporaryDirectory() as temporary:
        theirs = loss_in_pytorch(
            stored, afl.build(stored.config).data.test, pathlib.Path(temporary)
        )
    ours = stored.metrics.test_loss.iloc[-1]
    print(f"The test loss is {ours:.6f} here, and {theirs:.6f} in PyTorch.")
    sys.exit(int(not abs(ours - theirs) < 1e-3 * theirs))
