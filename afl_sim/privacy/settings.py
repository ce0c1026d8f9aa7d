"""What users say of privacy."""

import dataclasses

import numpy as np

from afl_sim.base import errors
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
NOISE = errors.one_of(CORRELATIONS)
DELTA = errors.number(1e-30, 0.5)
EPSILON = errors.number(1e-3, 1e6)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Privacy(Record):
    """Clipping and noise around a rule that sums its updates. docs/privacy.md gives the guarantee.

    Attributes:
        clip: the bound on each update's L2 norm, applied last before its weight.
        noise_multiplier: z. Noise of the deviation z * clip is added to each round's weighted sum.
        epsilon: a budget, past which no round is made. Without z, the least z is found that stays
            within it for `rounds` or until `time`, or else until `max_jobs` or a trace ends it.
        delta: of the reported epsilon.
        noise: `independent`, or `blt`, which is correlated across rounds.
        rounds: how many the budget has to last.
        time: until when the budget has to last.
        seed: None draws a secret key from the operating system, which only states hold. A number
            makes the noise repeatable, so that whoever knows it can subtract the noise.
        amplify: takes the lower bound for sampled clients in sync mode, which holds only if the
            draws stay secret.
        public_initial: states that the `params` given to `init` have learnt nothing from the
            clients' examples.

    Examples:
        >>> privacy = Privacy(clip=0.5, epsilon=8, rounds=200, noise="blt")
    """

    clip: float
    noise_multiplier: float | None = None
    epsilon: float | None = None
    delta: float = 1e-5
    noise: str = "independent"
    rounds: int | None = None
    time: float | None = None
    seed: int | None = None
    amplify: bool = False
    public_initial: bool = False

    def __post_init__(self) -> None:
        errors.POSITIVE.check(clip=self.clip)
        optional = errors.NON_NEGATIVE | errors.NONE
        optional.check(noise_multiplier=self.noise_multiplier, time=self.time)
        (EPSILON | errors.NONE).check(epsilon=self.epsilon)
        (errors.ROUNDS | errors.NONE).check(rounds=self.rounds)
        (errors.SEED | errors.NONE).check(seed=self.seed)
        errors.BOOLEAN.check(amplify=self.amplify, public_initial=self.public_initial)
        DELTA.check(delta=self.delta)
        NOISE.check(noise=self.noise)
        if self.noise_multiplier is None and self.epsilon is None:
            raise errors.InputError("privacy needs a noise_multiplier or an epsilon.")


class NotPrivateError(errors.InputError):
    """Something that the accounting does not cover."""

    def __init__(self, subject: str, reason: str) -> None:
        super().__init__(subject, reason)
        self.subject, self.reason = subject, reason

    def __str__(self) -> str:
        return f"With privacy, {self.subject} would make epsilon false: {self.reason}."
