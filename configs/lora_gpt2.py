"""Fine-tunes distilgpt2 with LoRA on a table of texts, such as the speeches in Shakespeare's plays.

scripts/run --config=configs/lora_gpt2.py --config.data.path=speeches.csv

The table needs the columns `client` and `text`. docs/results.md has the time and the result.
"""

import afl_sim as afl


def get_config() -> afl.Config:
    config = afl.Config(num_clients=100, eval_every=10)
    config.data.path, config.data.text_column = "speeches.csv", "text"
    config.data.sequence_length, config.data.test_fraction = 32, 0.02
    config.model.name, config.model.pretrained = "gpt2", "distilbert/distilgpt2"
    config.model.lora_rank = 4
    config.client.steps, config.client.batch_size = 2, 4
    config.client.optimizer, config.client.learning_rate = "adam", 1e-3
    config.algorithm.name, config.schedule.concurrency = "fedbuff", 20
    config.stop.rounds, config.checkpoint.interval_seconds = 30, 60
    return config
