#!/usr/bin/env python3
"""Tunes and scores every bundled method in five scenarios. docs/leaderboard.md has the result.

Run it again to resume. With --add, it runs only your method, and ranks it among the stored scores.
"""

import argparse
import functools
import hashlib
import inspect
import itertools
import json
import logging
import multiprocessing
import os
import pathlib
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from scipy import stats

import afl_sim as afl

STORED = pathlib.Path(__file__).parents[1] / "docs/leaderboard.csv"
CLIENTS, TIME, TUNING_SEED, SEEDS = 20, 200.0, 0, [1, 2, 3, 4, 5]
FAILED, TRIES_OF_A_FAILURE = 0.3, 14  # an accuracy, and a number of runs
STEP_TIMES = stats.lognorm.ppf((np.arange(CLIENTS) + 0.5) / CLIENTS, 0.7).round(3)
COMMON = {
    "num_clients": CLIENTS,
    "data.validation_fraction": 0.2,
    "schedule.mean_latencies": STEP_TIMES.tolist(),
    "schedule.latency_per_step": True,
    "eval_interval": TIME / 10,
    "eval_batch_size": 12_000,
    "execution.parallel_clients": 1,  # each core has a process of its own
}
SKEWED = {"data.partition": "dirichlet_equal", "data.alpha": 0.1}
SCENARIOS = {
    "Similar": {"data.partition": "iid"},
    "Skewed": SKEWED,
    "Tied": SKEWED | {"schedule.latency_by_label": True},
    "Erratic": SKEWED
    | {"schedule.latency": "pareto", "schedule.latency_shape": 1.2, "schedule.dropout": 0.3},
    "Attacked": {"data.partition": "iid", "attack.name": "ipm", "attack.speed": 4.0},
}

RATE, SERVER_RATE = "client.learning_rate", "algorithm.server_learning_rate"
WITHOUT_SHARED_MODEL = ["centralized", "ditto", "fedbn", "fedper", "local"]
WITHOUT_SHARED_MODEL += ["fedproto", "ifca", "per_fedavg", "pfedme"]
UNSCORED = ["fedlc", "fedntd", "heterofl", "moon", "port", "qfedavg"]  # as the page says
UNSCORED += ["adpsgd", "dsgd", "fedat", "halos", "sgp"]
SYNC = {"schedule.mode": "sync", "schedule.buffer_size": "all"}
VARIANTS = {
    "fedavg, sync": SYNC,
    "median, sync": SYNC,
    "fedbuff, fedcompass": {"schedule.policy": "fedcompass"},
    "latest_median, unweighted": {"algorithm.weighted": False},
    "diloco": {"client.steps": 10},
    "async_diloco": {"client.steps": 10},
    "fedasync": {"schedule.buffer_size": 1},
}
# What is tuned beside the client's rate, and where it starts. Otherwise it is the server's rate.
# After a single local step, that would only multiply the client's.
SECOND = {
    "fedasync": {"algorithm.alpha": 1 / 3},
    "feddyn": {"algorithm.alpha": 0.01},
    "dc_asgd": {"algorithm.compensation": 0.04},
    "rennala": {"schedule.buffer_size": 3},
    "ringmaster": {"schedule.restart_staleness": 27},
    "zeno": {"algorithm.penalty": 0.001},
    **{name: {} for name in ["area", "asgd", "basgd", "delay_adaptive", "latest_median"]},
    **{name: {} for name in ["malenia", "rescaled", "ringleader"]},
}

OF_THE_CLOCKS = (
    "seed arrivals delays rate_sigma latency latency_shape latency_by_label dropout availability "
    "period online_fraction windows upload download devices one_draw_per_job"
)

Method = str | pathlib.Path  # a bundled one's title, or a config file
KERNELS = functools.cache(afl.KernelCache)


def prepare(source: str | None, file: pathlib.Path) -> None:
    """Fashion-MNIST at half its resolution, which makes a run four times as cheap."""
    dataset, arrays = afl.data.read(source) if source else afl.data.load("fashion_mnist"), {}
    if dataset.train["y"][:5].tolist() != [9, 0, 0, 3, 0]:
        raise afl.InputError(f"{source} does not hold Fashion-MNIST.")
    for split, own in (("train", dataset.train), ("test", dataset.test)):
        x = own["x"].reshape(-1, 14, 2, 14, 2, 1).mean(axis=(2, 4)).round().astype(np.uint8)
        arrays |= {f"x_{split}": x, f"y_{split}": own["y"]}
    np.savez(file, **arrays)


def starting_point_of_file(file: pathlib.Path) -> dict[str, float]:
    """It refuses what would be compared unfairly, or be dropped unseen."""
    config = afl.load_config(file)
    client, extra = config.client, vars(config.extra)
    start = {RATE: client.learning_rate} | {f"extra.{name}": v for name, v in extra.items()}
    if len(start) > 2 or not all(isinstance(v, float) and v > 0 for v in start.values()):
        raise afl.InputError(
            f"{file}: {RATE} and at most one argument of get_config are tuned, and must be "
            "floats above 0, such as 1.0. Round a count yourself."
        )
    other = afl.load_config(file, **{name: value / 3 for name, value in extra.items()})
    is_personal = client.personal or client.keeps_stats
    rules = {
        f"{RATE} is tuned anyway, so give it a number": other.client.learning_rate == start[RATE],
        "the clocks charge for steps of 32, so leave client.batch_size": client.batch_size == 32,
        "no scenario is private, so leave privacy unset": config.privacy == afl.Config().privacy,
        "data.server_examples may be 100 at most": (config.data.server_examples or 0) <= 100,
        "only federated methods with one shared model are compared": not is_personal
        and config.algorithm.name not in WITHOUT_SHARED_MODEL,
    }
    for rule, holds in rules.items():
        if not holds:
            raise afl.InputError(f"{file}: {rule}.")
    return start


def starting_point(method: Method) -> dict[str, float]:
    if isinstance(method, pathlib.Path):
        return starting_point_of_file(method)
    if (name := method.partition(",")[0]) in SECOND:
        return {RATE: 0.05} | SECOND[name]
    own = inspect.signature(getattr(afl.algorithms, name)).parameters["server_learning_rate"]
    return {RATE: 0.05, SERVER_RATE: own.default}


def config_for(method: Method, settings: dict[str, object]) -> afl.Config:
    """Of a file, only the method counts: the client, the algorithm, and who is asked when."""
    config, extra = afl.Config(), {k[6:]: v for k, v in settings.items() if k.startswith("extra.")}
    if isinstance(method, pathlib.Path):
        own = afl.load_config(method, **extra)
        for name in OF_THE_CLOCKS.split():
            setattr(own.schedule, name, getattr(config.schedule, name))
        config.client, config.algorithm, config.schedule = own.client, own.algorithm, own.schedule
        config.data.server_examples = own.data.server_examples
        config.skip_nonfinite = own.skip_nonfinite
    else:
        settings = (
            {"algorithm.name": method.partition(",")[0]} | VARIANTS.get(method, {}) | settings
        )
    for path, value in settings.items():
        section, _, name = path.rpartition(".")
        if section != "extra":
            setattr(getattr(config, section) if section else config, name, value)
    return config


def train(config: afl.Config) -> dict[str, float]:
    """The accuracies are means over the last five evaluations, and 0 after a divergence."""
    sim = afl.build(config, cache=KERNELS())
    try:
        state, rows = sim.run(sim.init(), time=TIME)
    except afl.DivergenceError:
        return {"validation": 0.0, "test": 0.0, "updates": 0}
    last = pd.DataFrame(rows[-5:]).mean()
    accuracies = {split: round(last[f"{split}_accuracy"], 5) for split in ("validation", "test")}
    return accuracies | {"updates": state.arrivals}


def tune(start: dict[str, float], score: Callable[[dict[str, float]], float]) -> dict[str, float]:
    """The best of nine points around `start`, widened until all its neighbours have been tried."""
    factor, reach = (3, 1) if len(start) == 2 else (3**0.5, 4)

    def around(point: tuple[int, ...], reach: int) -> list[tuple[int, ...]]:
        return list(itertools.product(*(range(own - reach, own + reach + 1) for own in point)))

    def settings(point: tuple[int, ...]) -> dict[str, float]:
        pairs = zip(start.items(), point, strict=True)
        return {name: type(value)(float(f"{value * factor**n:.3g}")) for (name, value), n in pairs}

    origin = (0,) * len(start)
    scores, new = {origin: score(settings(origin))}, around(origin, reach)
    while new:
        for point in new:
            try:
                scores[point] = score(settings(point))
            except afl.InputError:  # beyond the setting's range
                scores[point] = -1
        best = max(scores, key=lambda point: scores[point])  # of equals, the first
        new = [point for point in around(best, 1) if point not in scores]
        if scores[best] < FAILED and len(scores) >= TRIES_OF_A_FAILURE:
            break  # it would wander among rates at which nothing is learnt
    return settings(best)


def enter(
    data: pathlib.Path, runs: pathlib.Path, method: Method, scenario: str
) -> list[dict[str, object]]:
    """A row for each seed. Each run leaves a file in `runs`, by which a second call skips it."""

    fixed, tried = COMMON | SCENARIOS[scenario], set()
    title = method if isinstance(method, str) else method.stem

    def run(seed: int, tuned: dict[str, float]) -> dict[str, float]:
        settings = fixed | tuned | {"seed": seed}
        key = repr([afl.__version__, title, VARIANTS.get(title), TIME, settings])
        file = runs / hashlib.sha256(key.encode()).hexdigest()
        if not file.exists():
            config = config_for(method, settings | {"data.path": data})
            (draft := file.with_suffix(".part")).write_text(json.dumps(train(config)))
            draft.replace(file)
        tried.add(str(tuned))
        return json.loads(file.read_text())

    best = tune(starting_point(method), lambda tuned: run(TUNING_SEED, tuned)["validation"])
    facts = {"method": title, "scenario": scenario, "tried": len(tried)}
    facts["tuned"] = " ".join(f"{name}={value}" for name, value in best.items())
    print(*facts.values(), sep=" | ", flush=True)
    return [facts | {"seed": seed} | run(seed, best) for seed in SEEDS]


def table(scores: pd.DataFrame) -> str:
    """Test accuracies in percent with their standard errors, by the mean of the first four."""
    cells = {}
    for scenario in SCENARIOS:
        own = scores[scores.scenario == scenario].groupby("method").test
        mean = 100 * own.mean()
        text = mean.map("{:.1f} ± ".format) + (100 * own.sem()).map("{:.1f}".format)
        text = text.mask(mean >= mean.max() - 1, "**" + text + "**")
        cells[scenario] = text.mask(own.min() == 0, "diverges").mask(mean < 100 * FAILED, "fails")
    updates = scores[scores.scenario == "Similar"].groupby("method").updates.mean()
    rows = pd.DataFrame(cells).assign(Updates=updates.map("{:,.0f}".format))
    order = scores[scores.scenario != "Attacked"].groupby("method").test.mean()
    lines = [["Method", *rows.columns], ["---"] * (1 + len(rows.columns))]
    lines += [[f"`{name}`", *rows.loc[name]] for name in order.sort_values(ascending=False).index]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", type=pathlib.Path, help="a config file with your method")
    parser.add_argument("--data", help="a folder of Fashion-MNIST's IDX files; by default TFDS")
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/leaderboard")
    parser.add_argument("--processes", type=int, default=min(8, os.cpu_count()))
    options = parser.parse_args()
    names = (name for name in afl.algorithms.__all__ if name not in WITHOUT_SHARED_MODEL + UNSCORED)
    methods: list[Method] = [options.add] if options.add else sorted({*names, *VARIANTS})
    try:
        stored = pd.read_csv(STORED) if options.add else None
        if options.add and options.add.stem in set(stored.method):
            raise afl.InputError(f"{options.add} has the name of a bundled method. Rename it.")
        starting_point(methods[0])  # for the faults of a file, before any work
        (runs := options.workdir / "runs").mkdir(parents=True, exist_ok=True)
        prepare(options.data, data := options.workdir / "data.npz")
        pairs = zip(*itertools.product(methods, SCENARIOS), strict=True)
        spawn = multiprocessing.get_context("spawn")
        with (
            tempfile.TemporaryDirectory() as fresh,  # for a user's code, which may have changed
            ProcessPoolExecutor(
                options.processes, spawn, logging.disable, [logging.WARNING]
            ) as pool,
        ):
            call = functools.partial(enter, data, pathlib.Path(fresh) if options.add else runs)
            together = 1 if options.add else len(SCENARIOS)  # these share their compiled code
            rows = pool.map(call, *pairs, chunksize=together)
            scores = pd.concat([stored, pd.DataFrame(itertools.chain(*rows))])
    except (afl.InputError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    name = f"with_{options.add.stem}" if options.add else "leaderboard"
    scores.drop(columns="validation").to_csv(options.workdir / f"{name}.csv", index=False)
    print(f"\n{table(scores)}")


if __name__ == "__main__":
    main()
