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
    load = getattr(
        transformers, f"AutoModelFor{'CausalLM' if y.ndim == 2 else kind}"
    ).from_pretrained
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True}
    if run.config.model.lora_rank:
        run.export(folder, format="peft")
        settings = transformers.AutoConfig.from_pretrained(source if y.ndim == 2 else folder)
        model = peft.PeftModel.from_pretrained(load(source, config=settings, **options), folder)
    else:
        run.export(folder / "own.safetensors")
        model = load(source, num_labels=len(run.class_names or "01"), **options)
        arrays = load_file(folder / "own.safetensors")
        model.load_state_dict(
            {k.removeprefix("model."): v for k, v in arrays.items()}, strict=False
        )
    if x.ndim == 4:
        processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
        as_sized = {"do_resize": False, "do_center_crop": False, "return_tensors": "pt"}
        inputs = processor(list(test["x"]), input_data_format="channels_last", **as_sized)
    elif y.ndim == 1:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder if run.config.model.lora_rank else source
        )
        rows = {"input_ids": [row[row >= 0].tolist() for row in x]}
        inputs = tokenizer.pad(rows, return_tensors="pt")
    else:
        inputs = {"input_ids": x.long()}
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
