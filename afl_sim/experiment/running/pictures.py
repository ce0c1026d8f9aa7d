"""The pictures in a finished run's folder."""

from afl_sim.experiment import plots
from afl_sim.experiment.running import plan
from afl_sim.experiment.settings.build import Built
from afl_sim.experiment.storage.results import Run


def write_pictures(built: Built, run: Run, rounds: int) -> None:
    data, statistics = built.simulation.data, plan.statistics(built, rounds)
    figures = {
        "learning_curves": plots.learning_curves(run.metrics),
        "arrivals": plots.arrivals(statistics),
        "staleness": plots.staleness(statistics),
        "shares": plots.shares(statistics, data),
    }
    if built.dataset.class_names:
        figures["label_split"] = plots.label_split(data)
    (run.path / "plots").mkdir(exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(run.path / "plots" / f"{name}.png")
