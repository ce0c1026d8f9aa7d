"""What users say of privacy."""

import dataclasses
from typing import Annotated, Any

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
_FOUND, _OF_CLIENTS = Unused("with privacy.epsilon"), Unused("unless privacy.unit is client")


def _or_for_each(number: errors.Accepts) -> errors.Accepts:
    return number | errors.list_of("a list with one for each client", number)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Privacy(Checked, Record):
    """Clipping and noise, at the server or in each client. See [the guarantees](privacy.md).

    Attributes:
        clip: the bound on the L2 norm of each update or, with `example`, of each one's gradient.
        unit: who is hidden. With `client`, the server adds noise to each round's weighted sum. With
            `example`, each client runs DP-SGD, and a table's groups count as its examples.
        noise_multiplier: z, so that the noise has the deviation z * clip. With `example`, it may be
            a list with each client's.
        epsilon: a budget, past which the run is refused. Without z, the least z is found that stays
            within it until the run's stop, or else until `max_jobs` or a trace ends it. With
            `example` each client gets its own z, and the budget may be a list too.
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
    unit: Annotated[str, errors.one_of(["client", "example"]), PROBLEM] = "client"
    noise_multiplier: Annotated[Any, _or_for_each(errors.NON_NEGATIVE), PROBLEM, _FOUND] = None
    epsilon: Annotated[Any, _or_for_each(errors.number(1e-3, 1e6)), PROBLEM] = None
    delta: Annotated[float, errors.number(1e-30, 0.5), PROBLEM] = 1e-5
    noise: Annotated[str, errors.one_of(CORRELATIONS), _OF_CLIENTS] = "independent"
    rounds: int | None = None
    time: float | None = None
    seed: Annotated[int | None, errors.SEED] = None
    amplify: Annotated[bool, errors.BOOLEAN, _OF_CLIENTS] = False
    public_initial: Annotated[bool, errors.BOOLEAN] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        (errors.NON_NEGATIVE | errors.NONE).check(time=self.time)
        (errors.ROUNDS | errors.NONE).check(rounds=self.rounds)
        if self.noise_multiplier is None and self.epsilon is None:
            raise errors.InputError("privacy needs a noise_multiplier or an epsilon.")
        if self.unit == "client" and (np.ndim(self.noise_multiplier) or np.ndim(self.epsilon)):
            raise errors.InputError(
                "A noise or a budget for each client needs privacy.unit=example."
            )
        if self.unit == "example" and (self.amplify or self.noise != "independent"):
            raise errors.InputError("privacy.amplify and privacy.noise need privacy.unit=client.")


class NotPrivateError(errors.InputError):
    """Something that the accounting does not cover."""

    def __init__(self, subject: str, reason: str) -> None:
        super().__init__(subject, reason)
        self.subject, self.reason = subject, reason

    def __str__(self) -> str:
        return f"With privacy, {self.subject} would make epsilon false: {self.reason}."
