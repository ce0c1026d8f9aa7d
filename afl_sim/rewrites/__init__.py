"""Replaces operations of a traced function with forms that are faster on a CPU.

Each form equals its operation up to rounding, in its value and in its derivatives. It is chosen by
shapes alone, so that runs repeat. All other operations pass through, and so does whatever is
inside a custom derivative. A banded, Winograd or Fourier convolution spreads an infinite input over
more outputs than XLA's does.

Each form exists because a layer with its gradients takes this many times as long without it, as
`scripts/benchmarks/layers.py gains` measures on one core:

    pooling   18     banded    4.6 over patches    fourier     4.0 over rowwise
    patches   35     rowwise   2.2 over patches    recurrence  2.2
    grouped   29     winograd  2.7 over patches    sums        1.3
    depthwise 420                                  products    1.15; of few outputs on AVX2, 0.94

Convolutions of 7x7 with a stride of 2 on 16 channels still take over twice as long as PyTorch's
(`layers.py cliffs`). For LSTMs, computing the gates again in place of storing them gains nothing,
and telling `malloc` to keep XLA's memory gains at most 7% while it changes the whole process.
"""

import functools

from afl_sim.rewrites import convolutions, interpreter, pooling, products, recurrence, sums

_RULES: interpreter.Rules = {
    "dot_general": products.rule,
    "reduce_window_max": pooling.max_rule,
    "reduce_window_sum": pooling.sum_rule,
    "scan": recurrence.rule,
}


def choose_rules(platform: str, batched: bool) -> interpreter.Rules:
    """Apply them before differentiating: a traced gradient has lost the operations' form."""
    if platform != "cpu":
        return {"conv_general_dilated": convolutions.accelerator_rule} if batched else {}
    return {**_RULES, "conv_general_dilated": functools.partial(convolutions.rule, always=batched)}


def choose_late_rules(platform: str) -> interpreter.Rules:
    """For a function with its gradient, which has products and sums of its own, or for a rule."""
    late: interpreter.Rules = {"dot_general": products.gradient_rule, "reduce_sum": sums.rule}
    return late if platform == "cpu" else {}
