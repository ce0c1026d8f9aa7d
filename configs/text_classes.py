"""Classifies texts with a pretrained encoder and LoRA. Needs the extra `torch`.

scripts/run --config=configs/text_classes.py --config.data.path=texts.csv

The table needs the columns `text` and `label`, and may have `client`.
"""

import afl_sim as afl


def get_config() -> afl.Config:
    config = afl.Config(num_clients=10, eval_every=10, eval_batch_size=64)
    config.data.path, config.data.text_column, config.data.sequence_length = "texts.csv", "text", 32
    config.model.name, config.model.lora_rank = "transformers", 8
    config.model.pretrained = "sentence-transformers/all-MiniLM-L6-v2"
    config.client.steps, config.client.batch_size = 4, 8
    config.client.optimizer, config.client.learning_rate = "adam", 2e-3
    config.algorithm.name, config.stop.rounds = "fedbuff", 20
    return config
