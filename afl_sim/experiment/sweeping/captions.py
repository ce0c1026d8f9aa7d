"""What a comparison's table says of all its rows."""

from collections.abc import Sequence
from typing import Any

from afl_sim.experiment import plots
from afl_sim.experiment.settings import naming, schedules
from afl_sim.experiment.settings.config import Config
from afl_sim.experiment.sweeping.choosing import Outcome
from afl_sim.experiment.sweeping.view import View


def of_results(groups: Sequence[Sequence[Outcome]], target: float | None, view: View) -> str:
    frames = [o.metrics for group in groups for o in group if o.metrics is not None]
    stops = {(o.config.stop.rounds, o.config.stop.time) for group in groups for o in group}
    (rounds, time), *others = stops
    reasons = {o.reason.split()[0] for group in groups for o in group if o.metrics is not None}
    when = "at the end"
    if not others and time is not None and "stop.rounds" not in reasons:
        when = f"at time {time:g}"
    elif not others and rounds is not None and "stop.time" not in reasons:
        when = f"after {rounds:,} rounds"
    if view.last > 1:
        shortest = min(map(len, frames), default=view.last)
        fewer = f" (a run has only {shortest})" * (shortest < view.last)
        when = f"over the last {view.last} common evaluations{fewer}, ending {when}"
    text = f"The {plots.words(str(view.metric))} {when}"
    if (counts := set(map(len, groups))) != {1}:
        figures = "mean and deviation" if view.center == "mean" else "median and quartiles"
        text += f", as the {figures} over {min(counts) if len(counts) == 1 else 'the'} seeds"
    return text + ("." if target is None else f". The target is {target:g}.")


def schedule(config: Config) -> str:
    """As in `sync, B=5, 10 steps`."""
    timing, client = config.schedule, config.client
    count, unit = (client.epochs, "epoch") if client.epochs else (client.steps, "step")
    has_size = config.topology.graph is None and not schedules.waits_for_all(timing.policy)
    is_all = config.topology.edges is not None and timing.buffer_size == config.num_clients
    size = f"B={'all' if is_all else timing.buffer_size}"
    parts = [naming.topology(config), naming.schedule(config), size * has_size]
    return ", ".join([*filter(None, parts), f"{count} {unit}{'s' * (count != 1)}"])


def of_what_is_common(groups: Sequence[Sequence[Outcome]], rows: list[dict[str, Any]]) -> str:
    """Whatever neither a row's name nor a column says."""
    configs, facts = [group[0].config for group in groups], []
    if "reached" in rows[0]:
        facts.append("Reached counts the seeds that got there, and a row needs all for a figure.")
    methods = {naming.method(config) for config in configs}
    if len(methods) == 1 and not all(min(methods) in row["name"] for row in rows):
        facts.append(f"The method is {min(methods)}.")
    if "schedule" not in rows[0]:
        facts.append(f"The schedule is {schedule(configs[0])}.")
    if all(config.schedule.latency_per_step for config in configs):
        facts.append("A job's time follows its local steps.")
    elif not any(config.schedule.latency_per_step or config.schedule.devices for config in configs):
        works = {(config.client.steps, config.client.epochs) for config in configs}
        facts += ["A job takes as long whatever its steps."] * (len(works) > 1)
    if "uploads" in rows[0]:
        is_free = not any(map(_pays_for_sending, groups))
        free = ", and are free: without a bandwidth, sending takes no time" * is_free
        has_nodes = any(map(naming.topology, configs))
        what = "clients' jobs that were taken" if has_nodes else "updates that the server took"
        facts.append(f"Uploads count the {what}{free}.")
    if "megabytes" in rows[0]:
        facts.append("Megabytes count what was sent in either direction.")
    return "".join(f" {fact}" for fact in facts)


def _pays_for_sending(group: Sequence[Outcome]) -> bool:
    timing, frame = group[0].config.schedule, group[0].metrics
    has_table = timing.devices is not None and frame is not None and "bytes_up" in frame
    rates = timing.upload, timing.download, group[0].config.topology.edge_bandwidth
    return has_table or any(rate is not None for rate in rates)


def of_tuning(outcomes: Sequence[Outcome], column: str) -> str:
    configs = [outcome.config for outcome in outcomes]
    fractions = sorted({config.data.validation_fraction for config in configs})
    shares = " or ".join(f"{100 * fraction:g}%" for fraction in fractions)
    text = f" Settings were tuned on {plots.words(column)}"
    if column.startswith("validation_"):
        text += f", for which {shares} of the training examples were held out of every run."
    else:
        text += ", with the runs that are shown."
    if any(config.privacy.clip is not None for config in configs):
        text += " A run's epsilon does not cover that choice."
    return text
