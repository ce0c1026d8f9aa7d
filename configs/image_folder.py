"""Gives a pretrained image model a new head, from a folder of images. Needs the extra `torch`.

scripts/run --config=configs/image_folder.py --config.data.path=photos

The folder has one for each class, as in photos/cats/1.jpg.
"""

import afl_sim as afl


def get_config() -> afl.Config:
    config = afl.Config(num_clients=10, eval_every=5, eval_batch_size=32)
    config.data.path, config.data.image_size = "photos", 56  # the model's own is 224
    config.model.name, config.model.pretrained = "transformers", "facebook/dinov2-small"
    config.model.trainable = ["classifier"]
    config.client.steps, config.client.batch_size = 3, 8
    config.client.optimizer, config.client.learning_rate = "adam", 2e-3
    config.algorithm.name, config.stop.rounds = "fedbuff", 10
    return config
