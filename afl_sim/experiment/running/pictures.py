"""The pictures in a finished run's folder."""

import contextlib
import logging

import numpy as np

from afl_sim.base import errors
from afl_sim.experiment import plots
from afl_sim.experiment.running import plan
from afl_sim.experiment.settings.build import Built
from afl_sim.experiment.storage.results import Run
from afl_sim.simulation import State

_log = logging.getLogger(__name__)
_TIMELINE_ARRIVALS = 100


def write_pictures(built: Built, run: Run, state: State) -> None:
    data, schedule = built.simulation.data, built.simulation.schedule.given(state.answers)
    try:
        statistics = plan.statistics(built, state.version, state.answers)
        last = schedule.event(len(statistics.time) - 1)
        repeats = last is not None and list(statistics.time[-1:]) == [last.time]
        repeats |= not schedule.traits.is_star  # whose statistics have only some of its arrivals
    except errors.InputError:
        repeats = False
    if not repeats:
        _log.warning(
            "No plots are drawn, and this run cannot be repeated or resumed: its schedule went "
            "otherwise when it was played again. Use only the rng that it gives your functions."
        )
        return
    few_rounds = np.searchsorted(statistics.commit_time, statistics.time[:_TIMELINE_ARRIVALS][-1])
    figures = {
        "learning_curves": plots.learning_curves(run.metrics),
        "arrivals": plots.arrivals(statistics),
        "staleness": plots.staleness(statistics),
        "shares": plots.shares(statistics, data),
    }
    try:
        figures["timeline"] = plots.timeline(schedule, min(state.version, max(1, int(few_rounds))))
    except errors.ArgumentError:
        _log.info("No timeline is drawn, since that needs fewer jobs in a round.")
    with contextlib.suppress(errors.ArgumentError):  # a star, or too large a graph
        figures["topology"] = plots.topology(built.simulation)
    if built.dataset.class_names:
        figures["label_split"] = plots.label_split(data, schedule.names)
    if built.simulation.privacy:
        figures["epsilons"] = plots.epsilons(built.simulation.client_epsilons(state), statistics)
    (run.path / "plots").mkdir(exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(run.path / "plots" / f"{name}.png")
