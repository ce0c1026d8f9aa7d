"""The rows of the leaderboard: each method's settings, and what is tuned for it."""

import dataclasses
import inspect
import pathlib
from typing import Any

import afl_sim as afl
from afl_sim.experiment.settings import naming
from afl_sim.experiment.settings.config import resolved
from ranking import scenarios

RATE, SERVER_RATE, STEPS = "client.learning_rate", "algorithm.server_learning_rate", "client.steps"
LOCAL_STEPS = {STEPS: (1, 4, 16)}
SYNC = {"schedule.mode": "sync", "schedule.buffer_size": "all"}
_OF_THE_CLOCKS = (
    "seed arrivals delays rate_sigma latency latency_shape latency_by_label dropout availability "
    "period online_fraction windows upload download devices one_draw_per_job"
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """A method, and what is tuned for it.

    Attributes:
        names: of the bundled methods that are this one rule here. The first is run.
        variant: what tells it from the other rows of that name.
        numbers: the settings that are tuned by factors of 3, and where each starts.
        counts: those that change the schedule, and all their values.
        takes_tracers: whether the first rung of its tuning is one `vmap`.
        file: a user's config, in place of a bundled method.
    """

    names: tuple[str, ...]
    variant: str
    settings: dict[str, Any]
    numbers: dict[str, float]
    counts: dict[str, tuple[int, ...]]
    takes_tracers: bool = True
    file: pathlib.Path | None = None

    @property
    def title(self) -> str:
        return " = ".join(self.names) + f", {self.variant}" * bool(self.variant)

    @property
    def mode(self) -> str:
        """Sync if every server waits for all that it has asked."""
        config = resolved(self.config({}))
        has_async_cloud = config.topology.edges and config.topology.cloud_mode == "async"
        return "sync" if naming.schedule(config) == "sync" and not has_async_cloud else "async"

    def config(self, settings: dict[str, Any]) -> afl.Config:
        """Of a file, only the method counts: the client, the algorithm, and who is asked when."""
        config = afl.Config()
        if self.file:
            extra = {k.removeprefix("extra."): v for k, v in settings.items() if "extra." in k}
            own = afl.load_config(self.file, **extra)
            for name in _OF_THE_CLOCKS.split():
                setattr(own.schedule, name, getattr(config.schedule, name))
            for name in ("client", "algorithm", "schedule", "topology", "skip_nonfinite", "extend"):
                setattr(config, name, getattr(own, name))
            config.data.server_examples = own.data.server_examples
        for path, value in (self.settings | settings).items():
            section, _, name = path.rpartition(".")
            if section != "extra":
                setattr(getattr(config, section) if section else config, name, value)
        return config

    def check(self, sim: afl.Simulation) -> None:
        """At every point of a file's tuning, since its argument may change the client."""
        if not self.file:
            return
        client = sim.algorithm.client
        is_shared = not (client.personal or client.keeps_stats or sim.algorithm.baseline)
        rules = {
            "the clocks count steps of 32, so leave client.batch_size": client.batch_size == 32,
            "a step costs at least a plain one, so raise client.cost to 1": client.cost >= 1,
            "only federated methods with one shared model are compared": is_shared,
        }
        _require(self.file, rules)


def _require(file: pathlib.Path, rules: dict[str, bool]) -> None:
    for rule, holds in rules.items():
        if not holds:
            raise afl.InputError(f"{file}: {rule}.")


def bundled(
    title: str,
    settings: dict[str, Any] | None = None,
    *,
    also: str | None = None,
    counts: dict[str, tuple[int, ...]] = LOCAL_STEPS,
    rate: float = 0.1,
) -> Entry:
    """The server's rate is tuned with the local steps, since after one it only scales the client's.

    `also` is one more of the method's arguments. Each starts at its default.
    """
    names, _, variant = title.partition(", ")
    name = names.split(" = ")[0]
    takes = inspect.signature(getattr(afl.algorithms, name)).parameters
    tuned = ["server_learning_rate"] * (STEPS in counts and name != "area") + [also]
    numbers = {RATE: rate} | {f"algorithm.{x}": takes[x].default for x in tuned if x in takes}
    settings = {"algorithm.name": name} | (settings or {})
    return Entry(tuple(names.split(" = ")), variant, settings, numbers, counts)


_RING, _LINK = {"topology.graph": "ring"}, scenarios.TO_THE_CLOUD
SHARED = [
    *(bundled(x, SYNC) for x in ["fedavg = fednova", "fedavgm", "fedadam", "fedyogi"]),
    *(bundled(x, SYNC) for x in ["fedadagrad", "scaffold", "heterofl"]),
    bundled("qfedavg", SYNC, also="q"),
    bundled("fedprox", SYNC, also="mu"),
    bundled("feddyn", SYNC, also="alpha"),
    bundled("moon", SYNC, also="mu"),
    bundled("fedlc", SYNC, also="tau"),
    bundled("fedntd", SYNC, also="beta"),
    bundled("diloco", rate=0.01),
    *map(bundled, ["fedavg = plain, async", "scaffold, async", "fedbuff", "fadas", "port"]),
    *map(bundled, ["area", "mifa, async", "ca2fl = fedvarp, async", "qafel"]),
    bundled("feddyn, async", also="alpha"),
    bundled("fedasync", {"schedule.buffer_size": 1}, also="alpha"),
    bundled("fedbuff, fedcompass", {"schedule.policy": "fedcompass"}),
    bundled("async_diloco", rate=0.01),
    *(bundled(x, counts={}) for x in ["asgd", "delay_adaptive", "rescaled"]),
    *(bundled(x, counts={}) for x in ["malenia", "ringleader"]),
    bundled("dc_asgd", also="compensation", counts={}),
    bundled("rennala", counts={"schedule.buffer_size": (4, 16, 64)}),
    bundled("ringmaster", counts={"schedule.restart_staleness": (8, 32, 128)}),
    bundled("fedavg, tree", SYNC | _LINK | {"topology.edges": 4, "topology.edge_rounds": 2}),
    bundled("fedat", _LINK | {"schedule.buffer_size": "all"}, also="mu"),
    bundled("halos", _LINK),
    bundled("dsgd, ring", _RING),
    bundled("adpsgd, ring", _RING),
    bundled("sgp, exponential", {"topology.graph": "exponential"}),
]
_TRIM = SYNC | {"algorithm.trim": scenarios.ATTACKERS / scenarios.CLIENTS}
_KNOWN = SYNC | {"algorithm.byzantine": scenarios.ATTACKERS}
DEFENCES = [
    *(bundled(x, SYNC) for x in ["fedavg", "median", "geometric_median", "centered_clipping"]),
    *(bundled(x, _KNOWN) for x in ["krum", "multi_krum"]),
    bundled("trimmed_mean", _TRIM),
    bundled("trimmed_mean, nnm", _TRIM | _KNOWN | {"algorithm.premix": "nnm"}),
    bundled("median, async"),
    bundled("async_diloco", rate=0.01),
    bundled("latest_median", counts={}),
    bundled("latest_median, unweighted", {"algorithm.weighted": False}, counts={}),
    bundled("basgd", {"algorithm.groups": 2 * scenarios.ATTACKERS + 1}, counts={}),
    bundled("zeno", also="penalty", counts={}),
]


def _personal(title: str, **given: Any) -> Entry:
    """The server's rate stays 1. A scan would gather a model for each test example."""
    entry = bundled(title, SYNC, **given)
    numbers = {name: x for name, x in entry.numbers.items() if name != SERVER_RATE}
    return dataclasses.replace(entry, numbers=numbers, takes_tracers=False)


PERSONAL = [
    *map(_personal, ["fedavg", "local", "fedper"]),
    _personal("ifca", counts=LOCAL_STEPS | {"algorithm.models": (2, 4, 8)}),
    *(_personal(x, also="mu") for x in ["ditto", "fedproto"]),
    _personal("pfedme", also="mu", rate=0.03),
    _personal("per_fedavg", also="alpha"),
]


def of_file(file: pathlib.Path) -> Entry:
    """It refuses what would be compared unfairly, or be dropped unseen."""
    config = afl.load_config(file)
    client, extra = config.client, vars(config.extra)
    numbers = {RATE: client.learning_rate} | {f"extra.{name}": v for name, v in extra.items()}
    if len(numbers) > 2 or not all(isinstance(v, float) and v > 0 for v in numbers.values()):
        raise afl.InputError(
            f"{file}: {RATE} and at most one argument of get_config are tuned, and must be "
            "floats above 0, such as 1.0. Round a count yourself."
        )
    other = afl.load_config(file, **{name: value / 3 for name, value in extra.items()})
    rules = {
        f"{RATE} is tuned anyway, so give it a number": other.client.learning_rate == numbers[RATE],
        "no scenario is private, so leave privacy unset": config.privacy == afl.Config().privacy,
        "data.server_examples may be 100 at most": (config.data.server_examples or 0) <= 100,
        "the links are the scenario's, so leave topology.edge_latency and edge_bandwidth": (
            config.topology.edge_latency is None and config.topology.edge_bandwidth is None
        ),
        "it has the name of a bundled method, so rename it": file.stem
        not in afl.algorithms.__all__,
    }
    _require(file, rules)
    entry = Entry((file.stem,), "", {}, numbers, {}, False, file)
    sim = afl.build(entry.config({}))  # which has the defaults that its method brings
    entry.check(sim)
    client = sim.algorithm.client
    counts = {} if client.steps == 1 else LOCAL_STEPS
    if client.epochs:
        counts = {"client.epochs": (client.epochs,)}
    is_tree = config.topology.edges is not None or sim.algorithm.cloud
    return dataclasses.replace(entry, counts=counts, settings=_LINK if is_tree else {})
