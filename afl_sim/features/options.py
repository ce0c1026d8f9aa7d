"""What a simulation is told beside its four parts. A config has the same at its top level."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

from afl_sim.base import errors
from afl_sim.base.declarations import MAY_CHANGE, SEED, Checked, Idle
from afl_sim.base.errors import BOOLEAN, FUNCTION
from afl_sim.base.records import Record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Checked, Record):
    """The further keyword arguments of `Simulation`.

    Attributes:
        seed: Of the initial model, batches and dropout. In a config, by default of the data and
            the schedule too.
        skip_nonfinite: Skip and count updates and rounds that are not finite, in place of ending as
            `diverged`.
        eval_every: Rounds between rows of metrics. The last round is always evaluated.
        eval_interval: In place of `eval_every`: rows at 0 and at each multiple of this [simulated
            time](runs.md#measuring).
        eval_train: Adds [`full_loss` and `grad_norm_sq`](runs.md#measuring).
        eval_batch_size: The most test examples in one call. It is lowered until no array of the
            call takes over 150 MB.
        eval_per_class: Also report `test_accuracy_per_class`.
        eval_per_client: Also report each metric's [spread over the
            clients](runs.md#each-client).
        eval_totals: Also report the staleness of all arrivals, and the discarded and lost jobs.
        test_shared_model: The `test_` columns score the server's model, although clients have
            [their own](runs.md#each-client).
        count_bytes: Also report [`bytes_up` and `bytes_down`](protocol.md#bytes-and-bandwidth). A
            bandwidth turns it on.
        report: `state -> {name: number}`, for [columns of your own](runs.md#measuring).
        extend: `spec -> spec`, for [what no hook can do](extending.md#writing-an-extension).
    """

    seed: Annotated[int, errors.SEED, SEED] = 0
    skip_nonfinite: Annotated[bool, BOOLEAN] = False
    eval_every: Annotated[int, errors.EVERY, MAY_CHANGE, Idle("with eval_interval")] = 1
    eval_interval: Annotated[float | None, errors.POSITIVE, MAY_CHANGE] = None
    eval_train: Annotated[bool, BOOLEAN, MAY_CHANGE] = False
    eval_batch_size: Annotated[int, errors.COUNT, MAY_CHANGE] = 500
    eval_per_class: Annotated[bool, BOOLEAN, MAY_CHANGE] = False
    eval_per_client: Annotated[bool, BOOLEAN, MAY_CHANGE] = False
    eval_totals: Annotated[bool, BOOLEAN, MAY_CHANGE] = False
    test_shared_model: Annotated[bool, BOOLEAN] = False
    count_bytes: Annotated[bool, BOOLEAN] = False
    report: Annotated[Callable[[Any], Any] | None, FUNCTION, MAY_CHANGE] = None
    extend: Annotated[Callable[[Any], Any] | None, FUNCTION] = None
