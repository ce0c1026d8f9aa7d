"""Against stale updates, and against the bias towards clients that arrive often."""

from typing import Annotated, Any

import optax

from afl_sim import aggregators
from afl_sim.aggregators import optimizers, staleness
from afl_sim.algorithms.protocol import Algorithm, Decay, Positive, ServerRate
from afl_sim.base import errors
from afl_sim.base.declarations import checked
from afl_sim.clients.client import Client

StalenessWeight = Annotated[
    str | staleness.Weight, errors.one_of(staleness.__all__) | errors.FUNCTION
]
OfWeight = Annotated[float | None, errors.NON_NEGATIVE]


@checked
def fedbuff(
    client: Client,
    *,
    server_learning_rate: ServerRate = 1.0,
    staleness_weight: StalenessWeight = "polynomial",
    staleness_decay: OfWeight = None,
    staleness_threshold: OfWeight = None,
) -> Algorithm:
    """x += eta * sum(s(t) delta) / B, with s(t) = 1 / sqrt(1 + t) by default (Nguyen et al. 2022).

    The paper's server also caps the clients that train at once: see the schedule's `concurrency`.
    Some libraries divide by N in place of B.

    Args:
        staleness_weight: s, as a name in `aggregators.staleness` or a function of the arrival.
        staleness_decay: the `decay` of `polynomial` or `hinge`, in place of its default.
        staleness_threshold: the `threshold` of `hinge`, in place of its default.
    """
    weight = _weight(staleness_weight, decay=staleness_decay, threshold=staleness_threshold)
    rule = aggregators.mean(optax.sgd(server_learning_rate), divisor="buffer", weight=weight)
    return Algorithm(client, rule)


@checked
def fedasync(
    client: Client,
    *,
    alpha: Annotated[float, errors.FRACTION] = 0.6,
    staleness_weight: StalenessWeight = "polynomial",
    staleness_decay: OfWeight = None,
    staleness_threshold: OfWeight = None,
) -> Algorithm:
    """x = (1 - a) x + a z at every arrival, with a = alpha * s(t) (Xie et al. 2019). Needs B = 1.

    The paper's clients also have a proximal term; for that, pass `fedprox(client).client`.

    Args:
        alpha: the weight of an update that is not stale, above 0 and up to 1.
        staleness_weight: as in `fedbuff`.
        staleness_decay: as in `fedbuff`.
        staleness_threshold: as in `fedbuff`.
    """
    weight = _weight(staleness_weight, decay=staleness_decay, threshold=staleness_threshold)
    return Algorithm(client, aggregators.mixing(lambda arrival: alpha * weight(arrival)))


@checked
def fadas(
    client: Client,
    *,
    server_learning_rate: ServerRate = 0.001,
    b1: Decay = 0.9,
    b2: Decay = 0.99,
    eps: Positive = 1e-3,
    staleness_threshold: OfWeight = None,
    bias_correction: Annotated[bool, errors.BOOLEAN] = False,
) -> Algorithm:
    """AMSGrad on sum(delta) / B (Wang et al. 2024), whose code has eps 1e-8 and `bias_correction`.

    Args:
        b1: as in `fedadam`.
        b2: as in `fedadam`.
        eps: as in `fedadam`.
        staleness_threshold: eta is divided by the buffer's largest t once that passes this.
        bias_correction: divides both moments by their weights so far, as Adam does.
    """
    moment = optimizers.adam_moment(b2)
    server = optimizers.adaptive(server_learning_rate, b1, eps, moment, amsgrad=True)
    if bias_correction:
        server = optimizers.corrected_amsgrad(server_learning_rate, b1, b2, eps)
    if staleness_threshold is not None:
        server = optax.chain(server, optimizers.divide_by_staleness(staleness_threshold))
    return Algorithm(client, aggregators.mean(server, divisor="buffer"))


@checked
def area(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += sum(z - y_i) / N; y_i <- z (Iakovidou and Kim 2024, arXiv 2405.10123)."""
    if server_learning_rate != 1:
        problem = "must be 1 for area, whose model is exactly the mean of the clients' models."
        raise errors.ArgumentError("server_learning_rate", problem)
    return Algorithm(client.replace(scale_by_size=True), aggregators.model_average())


@checked
def mifa(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * the mean of all N clients' latest deltas (Gu et al. 2021).

    Old deltas are applied in every round, so it needs a client step about B / N of the usual.
    The paper stores gradients and rescales them by the current learning rate; we store deltas.
    """
    rule = aggregators.cached_mean(optax.sgd(server_learning_rate), divisor="clients")
    return Algorithm(client.replace(scale_by_size=True), rule)


@checked
def ca2fl(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """x += eta * (h + sum(delta - h_i) / B) (Wang et al. 2024).

    h_i is client i's latest delta, refreshed at each arrival; h is their mean before the round.
    """
    rule = aggregators.cached_mean(optax.sgd(server_learning_rate), divisor="buffer")
    return Algorithm(client, rule)


@checked
def fedvarp(client: Client, *, server_learning_rate: ServerRate = 1.0) -> Algorithm:
    """The rule of `ca2fl`, as first proposed for sync mode (Jhunjhunwala et al. 2022)."""
    return ca2fl(client, server_learning_rate=server_learning_rate)


def _weight(kind: str | staleness.Weight, **options: Any) -> staleness.Weight:
    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        if kind != "hinge" and (kind, name) != ("polynomial", "decay"):
            raise errors.ArgumentError(f"staleness_{name}", f"is not used by the weight {kind}.")
    return getattr(staleness, kind)(**given) if isinstance(kind, str) else kind
