"""Tunes a small Llama-style model on prompts and responses, with LoRA. Needs the extra `torch`.

scripts/run --config=configs/instructions.py --config.data.path=pairs.csv

The table needs the columns `prompt` and `response`, and may have `client`.
"""

import afl_sim as afl


def get_config() -> afl.Config:
    config = afl.Config(num_clients=6, eval_every=3, eval_batch_size=8)
    config.data.path, config.data.sequence_length = "pairs.csv", 32
    config.data.prompt_column, config.data.text_column = "prompt", "response"
    config.model.name, config.model.lora_rank = "transformers", 8
    config.model.pretrained = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.client.steps, config.client.batch_size = 2, 2
    config.client.optimizer, config.client.learning_rate = "adam", 2e-3
    config.algorithm.name, config.schedule.buffer_size, config.stop.rounds = "fedbuff", 3, 6
    return config
