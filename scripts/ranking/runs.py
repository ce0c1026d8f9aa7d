"""One entry's runs in one scenario. Each leaves a file, by which a second call skips it."""

import dataclasses
import functools
import hashlib
import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

import afl_sim as afl
from afl_sim.base import cache
from ranking import scenarios
from ranking.entries import RATE, Entry
from ranking.scenarios import ATTACKS, TUNING_SEED
from ranking.tuning import RUNGS, Settings, tune

EVALUATIONS, LAST = 10, 3
_kernels = functools.cache(afl.KernelCache)


@functools.cache
def _code() -> list[object]:
    return [
        cache.own_code(),
        *(pathlib.Path(x).read_text() for x in (scenarios.__file__, __file__)),
    ]


@dataclasses.dataclass(frozen=True)
class Trial:
    entry: Entry
    scenario: str
    data: pathlib.Path  # the folder that `prepare` has filled
    store: pathlib.Path

    def rows(self) -> list[dict[str, Any]]:
        """One for each seed and, where there are attackers, for each attack."""
        is_attacked = self.scenario == "Attacked"
        during = scenarios.attack("alie", 1.5) if is_attacked else {}
        best = tune(self.entry.numbers, self.entry.counts, functools.partial(self.scores, during))
        facts = {"method": self.entry.title, "mode": self.entry.mode, "scenario": self.scenario}
        facts["tuned"] = " ".join(f"{name}={value}" for name, value in best.items())
        print(*facts.values(), sep=" | ", flush=True)
        cases = {(None, None): {}}
        for name in ATTACKS if is_attacked else ():
            strength = self._most_harmful(name, best)
            cases[name, strength] = scenarios.attack(name, strength)
        return [
            facts
            | {"attack": name, "strength": strength, "seed": seed}
            | self.run(best | case, seed)
            for (name, strength), case in cases.items()
            for seed in scenarios.SEEDS
        ]

    def _most_harmful(self, name: str, best: Settings) -> float | None:
        def accuracy(strength: float | None) -> float:
            return self.scores(scenarios.attack(name, strength), [best], 1)[0]

        return min(ATTACKS[name], key=accuracy) if len(ATTACKS[name]) > 1 else ATTACKS[name][0]

    def scores(
        self, during: dict[str, Any], candidates: list[Settings], share: float
    ) -> list[float]:
        """On the held-out examples, after that share of the time."""
        if share == RUNGS[0][0] and self.entry.takes_tracers:
            return self._kept(
                [during, candidates, share], lambda: self.scan(during, candidates, share)
            )

        def accuracy(candidate: Settings) -> float:
            try:
                return self.run(during | candidate, TUNING_SEED, share)["accuracy"]
            except afl.InputError:
                if self.entry.numbers.items() <= candidate.items():
                    raise
                return -1  # a number has left its range

        return list(map(accuracy, candidates))

    def scan(self, during: dict[str, Any], candidates: list[Settings], share: float) -> list[float]:
        """All candidates in one `vmap`, which takes a fraction of the time of their single runs."""
        sim, time = self._build(during | candidates[0], TUNING_SEED, share)
        plan, client = sim.plan(time=time), sim.algorithm.client
        work = {"steps": client.steps, "optimizer": client.optimizer}

        def accuracy(numbers: dict[str, jax.Array], plan: afl.Plan) -> jax.Array:
            given = (self.entry.settings | numbers).items()
            arguments = {k.removeprefix("algorithm."): v for k, v in given if "algorithm." in k}
            method = getattr(afl.algorithms, arguments.pop("name"))
            algorithm = method(afl.Client(learning_rate=numbers[RATE], **work), **arguments)
            return sim.scan(plan, algorithm=algorithm)[1]["test_accuracy"][-LAST:].mean()

        stacked = {k: np.float32([x[k] for x in candidates]) for k in self.entry.numbers}
        return np.nan_to_num(jax.jit(jax.vmap(accuracy, (0, None)))(stacked, plan)).tolist()

    def run(self, settings: dict[str, Any], seed: int, share: float = 1) -> dict[str, float]:
        """Accuracies are means over the last evaluations, and 0 after a divergence."""

        def train() -> dict[str, float]:
            sim, time = self._build(settings, seed, share)
            try:
                rows = pd.DataFrame(sim.run(sim.init(), time=time)[1])
            except afl.DivergenceError:
                return {"accuracy": 0.0}
            means, last = rows[-LAST:].mean(), rows.iloc[-1]
            sent = last.get("bytes_peers", last.get("bytes_up", 0) + last.get("bytes_down", 0))
            found = {
                "accuracy": means.test_accuracy,
                "megabytes": sent / 1e6,
                "rounds": last["round"],
            }
            if "client_accuracy_min" in means:
                found["worst_client"] = means.client_accuracy_min
            return {name: round(float(value), 5) for name, value in found.items()}

        return self._kept([settings, seed, share], train)

    def _build(self, settings: dict[str, Any], seed: int, share: float) -> tuple[Any, float]:
        settings = scenarios.COMMON | scenarios.SCENARIOS[self.scenario] | settings
        time, name = settings["stop.time"] * share, "tuning" if seed == TUNING_SEED else "final"
        settings |= {"seed": seed, "data.path": self.data / f"{name}.npz"}
        config = self.entry.config(settings | {"eval_interval": time / EVALUATIONS})
        config.execution.compiled = True  # three times as fast, but refused for some policies
        try:
            sim = afl.build(config, cache=_kernels())
        except afl.InputError:
            config.execution.compiled = False
            sim = afl.build(config, cache=_kernels())
        self.entry.check(sim)
        return sim, time

    def _kept(self, arguments: list[Any], compute: Callable[[], Any]) -> Any:
        """No run is found again after an edit of the package, the scenarios or this file."""
        key = repr([_code(), self.entry.title, self.entry.settings, self.scenario, arguments])
        file = self.store / hashlib.sha256(key.encode()).hexdigest()
        if not file.exists():
            (draft := file.with_suffix(".part")).write_text(json.dumps(compute()))
            draft.replace(file)
        return json.loads(file.read_text())
