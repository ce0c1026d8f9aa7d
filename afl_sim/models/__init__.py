"""The bundled Flax NNX models. Each is made by `(input_shape, num_classes, rngs)`."""

from afl_sim.models.networks import CNN, MLP, LogisticRegression, McMahanCNN, ResNet18, max_pool

__all__ = ["CNN", "MLP", "LogisticRegression", "McMahanCNN", "ResNet18", "max_pool"]
