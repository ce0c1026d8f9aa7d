"""What users say of privacy."""

import dataclasses
from typing import Annotated

import numpy as np

from afl_sim.base import errors
from afl_sim.base.declarations import PROBLEM, Checked, Unused
from afl_sim.base.records import Record

# The decays theta and scales w of C, whose first column is c_0 = 1 and c_r = sum(w theta^(r-1)).
# Those of `blt` are from McMahan, Xu and Zhang 2024.
CORRELATIONS = {
    "independent": (np.zeros(0), np.zeros(0)),
    "blt": (
        np.array([1, 0.99444531, 0.89859235, 0.49120014]),
        np.array([0.00703148, 0.10613807, 0.18981591, 0.19665947]),
    ),
}
RULE = "the aggregator"  # as the subject of an error
_FOUND = Unused("with privacy.epsilon")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Privacy(Checked, Record):
    """Clipping and noise around a rule that sums its updates. docs/privacy.md gives the guarantee.

    Attributes:
        clip: the bound on each update's L2 norm, applied last before its weight.
        noise_multiplier: z. Noise of the deviation z * clip is added to each round's weighted sum.
        epsilon: a budget, past which no round is made. Without z, the least z is found that stays
            within it until the run's stop, or else until `max_jobs` or a trace ends it.
        delta: of the reported epsilon.
        noise: `independent`, or `blt`, which is correlated across rounds.
        rounds: that stop, in rounds.
        time: that stop, in simulated time.
        seed: None draws a secret key for the noise. A number makes the noise repeatable, for
            experiments on public data: whoever knows it can subtract the noise.
        amplify: in sync mode, reports the lower epsilon that holds [if the draws stay
            secret](privacy.md#the-accounting).
        public_initial: states that `model.initial`, or what `sim.init` is given, [has learnt
            nothing](privacy.md#the-initial-model) from the clients' examples.

    Examples:
        >>> privacy = Privacy(clip=0.5, epsilon=8, rounds=200, noise="blt")
    """

    clip: Annotated[float, errors.POSITIVE]
    noise_multiplier: Annotated[float | None, errors.NON_NEGATIVE, PROBLEM, _FOUND] = None
    epsilon: Annotated[float | None, errors.number(1e-3, 1e6), PROBLEM] = None
    delta: Annotated[float, errors.number(1e-30, 0.5), PROBLEM] = 1e-5
    noise: Annotated[str, errors.one_of(CORRELATIONS)] = "independent"
    rounds: int | None = None
    time: float | None = None
    seed: Annotated[int | None, errors.SEED] = None
    amplify: Annotated[bool, errors.BOOLEAN] = False
    public_initial: Annotated[bool, errors.BOOLEAN] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        (errors.NON_NEGATIVE | errors.NONE).check(time=self.time)
        (errors.ROUNDS | errors.NONE).check(rounds=self.rounds)
        if self.noise_multiplier is None and self.epsilon is None:
            raise errors.InputError("privacy needs a noise_multiplier or an epsilon.")


class NotPrivateError(errors.InputError):
    """Something that the accounting does not cover."""

    def __init__(self, subject: str, reason: str) -> None:
        super().__init__(subject, reason)
        self.subject, self.reason = subject, reason

    def __str__(self) -> str:
        return f"With privacy, {self.subject} would make epsilon false: {self.reason}."
