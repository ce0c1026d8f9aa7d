"""The bundled Flax NNX models. All but `GPT2` are made by `(input_shape, num_classes, rngs)`."""

from afl_sim.models.gpt2 import GPT2, load_gpt2
from afl_sim.models.mobilenet import MobileNetV2
from afl_sim.models.networks import (
    CNN,
    LSTM,
    MLP,
    LogisticRegression,
    McMahanCNN,
    ResNet18,
    max_pool,
)
from afl_sim.models.predictor import Predictor
from afl_sim.models.transformer import Transformer

__all__ = [
    "CNN",
    "GPT2",
    "LSTM",
    "MLP",
    "LogisticRegression",
    "McMahanCNN",
    "MobileNetV2",
    "Predictor",
    "ResNet18",
    "Transformer",
    "load_gpt2",
    "max_pool",
]
