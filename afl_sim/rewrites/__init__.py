"""Replaces operations of a traced function with forms that are faster on a CPU.

Each form equals its operation up to rounding, in its value and in its derivatives. It is chosen by
shapes alone, so that runs repeat. All other operations pass through.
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
