#!/usr/bin/env python3
"""Compares our GPT-2's logits with those of `transformers`, and exits with 1 beyond 1e-3."""

import argparse
import json
import subprocess
import sys
import tempfile

import numpy as np
from flax import nnx

import afl_sim as afl
from afl_sim.models import hub

TEXT = "Now is the winter of our discontent,\nMade glorious summer by this sun of York. Café ☃"
THEIRS = """
import json, sys, numpy, transformers
name, text, file = sys.argv[1:]
ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
numpy.save(file, model(ids).logits.detach().numpy())
print(json.dumps(ids.tolist()))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment with transformers and PyTorch")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [options.python, "-c", THEIRS, options.model, TEXT, f"{folder}/logits.npy"]
        their_ids = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        expected = np.load(f"{folder}/logits.npy")
    ids = hub.Tokenizer(options.model)([TEXT])
    model = afl.models.GPT2(afl.models.load_gpt2(options.model), nnx.Rngs(0), lora_rank=4)
    distance = np.abs(model(np.array(their_ids)) - expected).max()
    print(f"Same tokens: {ids == their_ids}. The logits are within {distance:.1e}.")
    sys.exit(ids != their_ids or not distance < 1e-3)


if __name__ == "__main__":
    main()
