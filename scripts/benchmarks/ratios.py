"""Pairs of afl_sim's own runs, for scripts/benchmark.py. Each pair takes turns in one process."""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Generator
from unittest import mock

import jax
import job
import numpy as np
from ours import advance, config_for

import afl_sim as afl
from afl_sim.drivers import tuning
from afl_sim.drivers.host import kernels, threads

Work = Callable[[], object]


def ratio(first: Work, second: Work, repeats: int) -> float:
    """The median of the first's time over the second's, after a turn that compiles."""

    def seconds(work: Work) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median([seconds(first) / seconds(second) for _ in range(repeats + 1)][1:])


def rounds_of(
    config: afl.Config, rounds: int, patch: contextlib.AbstractContextManager | None = None
) -> Work:
    patch = patch or contextlib.nullcontext()
    with patch:
        sim = afl.build(config)

    def work() -> None:
        with patch:
            advance(sim, sim.init(), rounds)

    return work


def with_mean_of_buffer(config: afl.Config) -> afl.Config:
    config.algorithm.aggregator = afl.aggregators.buffered(
        lambda deltas, arrivals: jax.tree.map(lambda d: d.mean(axis=0), deltas)
    )
    return config


def paths(folder: str, repeats: int) -> dict[str, float]:
    """How much longer a run takes without each path of `drivers/`."""

    def tuned(**values: float) -> contextlib.AbstractContextManager:
        return mock.patch.multiple(tuning, **values)

    class WithoutLag(threads.Threads):
        def __init__(self, *args: object) -> None:
            super().__init__(*args)
            self.read_lag = 0

    logreg, epochs = config_for("logreg", folder), config_for("logreg", folder)
    epochs.client.epochs = 1
    batched = config_for("logreg", folder, **{"execution.batched": "true"})
    large = with_mean_of_buffer(config_for("mlp", folder, **{"schedule.buffer_size": "100"}))
    cases = {
        "compiling a job whole (`logreg`)": (logreg, 200, tuned(MAX_STEPS_COMPILED_WHOLE=0)),
        "several steps in a call (`logreg`, one epoch)": (epochs, 30, tuned(STEPS_IN_A_CALL=1)),
        "convolutions outside loops (`cnn`)": (
            config_for("cnn", folder),
            1,
            mock.patch.object(kernels, "convolves", lambda jaxpr: False),
        ),
        "grouped jobs (`logreg`)": (logreg, 200, tuned(JOBS_IN_A_GROUP=1)),
        "grouped adds (`logreg`)": (logreg, 200, tuned(MAX_ADDS_IN_A_GROUP=1)),
        "reading values late (`logreg`)": (
            logreg,
            200,
            mock.patch("afl_sim.drivers.engine.Threads", WithoutLag),
        ),
        "adding in place (`mlp`, `buffered`, B = 100)": (large, 2, tuned(MAX_MODELS_COPIED=10**6)),
        "a batch in one call (`logreg`, batched)": (
            batched,
            50,
            mock.patch("afl_sim.drivers.host.batched.Batched._needs_no_moves", lambda self: False),
        ),
    }
    return {
        name: ratio(rounds_of(config, rounds, patch), rounds_of(config, rounds), repeats)
        for name, (config, rounds, patch) in cases.items()
    }


def costs(folder: str, repeats: int) -> dict[str, float]:
    """Uses that must not cost much more than the plain one."""
    figures = {}
    for model, rounds in (("mlp", 5), ("logreg", 30)):
        settings = {"schedule.buffer_size": "100", "algorithm.name": "fedbuff"}
        summing = rounds_of(config_for(model, folder, **settings), rounds)
        keeping = rounds_of(with_mean_of_buffer(config_for(model, folder, **settings)), rounds)
        name = f"`buffered` over `fedbuff` (`{model}`, B = 100)"
        figures[name] = ratio(keeping, summing, repeats)
    plain = rounds_of(config_for("mlp", folder, **{"algorithm.name": "fedavg"}), 10)
    for method in ("moon", "pfedme", "heterofl"):
        hooked = rounds_of(config_for("mlp", folder, **{"algorithm.name": method}), 10)
        figures[f"`{method}` over `fedavg` (`mlp`)"] = ratio(hooked, plain, repeats)
    sim = afl.build(config_for("logreg", folder))
    early = sim.init()
    late = advance(sim, early, 40_000 // job.BUFFER)

    def step_in_turn(*states: afl.State) -> None:
        for _ in range(400 // len(states)):
            states = tuple(sim.step(state)[0] for state in states)

    figures["two states 40,000 arrivals apart in turn, over one"] = ratio(
        lambda: step_in_turn(early, late), lambda: step_in_turn(late), repeats
    )
    config = config_for("mlp", folder)
    config.num_clients, config.eval_per_client = 10_000, True
    each, whole = afl.build(config), afl.build(config_for("mlp", folder))
    state = whole.init()
    figures["evaluating 10,000 clients, over one pass (`mlp`)"] = ratio(
        lambda: each.evaluate(state), lambda: whole.evaluate(state), 5 * repeats
    )
    return figures


def ten_lines(server: afl.timing.Server) -> Generator:
    for client in range(server.num_clients):
        server.start(client)
    while True:
        own = yield server.wait()
        server.take(own)
        server.start(own.client)
        if server.buffered == server.buffer_size:
            server.commit()


def going_on(clients: int, arrivals: int, policy: object = None, **options: object) -> Work:
    """Each call trains 5,000 more arrivals of a tiny job, so that all other costs show."""
    x = np.random.default_rng(0).standard_normal((200_000, 64), np.float32)
    train, clocks = {"x": x, "y": x[:, :10].argmax(axis=1)}, afl.timing.Clocks(clients)
    sim = afl.Simulation(
        afl.flax_task(lambda rngs: afl.models.LogisticRegression((64,), 10, rngs)),
        afl.Data(train, {k: v[:500] for k, v in train.items()}, afl.data.iid(len(x), clients)),
        afl.timing.custom(clocks, policy, 100) if policy else afl.timing.asynchronous(clocks, 100),
        afl.algorithms.plain(afl.Client(steps=1)),
        eval_every=10**9,
        **options,
    )
    states = [advance(sim, sim.init(), arrivals // 100)]
    return lambda: states.append(advance(sim, states.pop(), 50))


def privacy(folder: str, repeats: int) -> dict[str, float]:
    """What an arrival costs with correlated noise, whose accounting is the dearer."""
    private = functools.partial(
        going_on, privacy=afl.Privacy(clip=1, noise_multiplier=1, noise="blt")
    )
    small = private(100, 1000)
    return {
        "with `blt`, over without privacy": ratio(small, going_on(100, 1000), repeats),
        "100,000 clients after 300,000 arrivals, over 100 clients at the start": ratio(
            private(100_000, 300_000), small, repeats
        ),
    }


def policies(folder: str, repeats: int) -> dict[str, float]:
    """What a policy costs, in the time of a run."""
    figures = {}
    for model, rounds in (("mlp", 40), ("logreg", 300)):
        config, built_in = config_for(model, folder), rounds_of(config_for(model, folder), rounds)
        config.schedule.policy = ten_lines
        name = f"the ten-line policy, over async mode (`{model}`)"
        figures[name] = ratio(rounds_of(config, rounds), built_in, repeats)
    choosing = {"schedule.policy": "power_of_choice"}
    serial = config_for("mlp", folder, **choosing, **{"execution.parallel_clients": "1"})
    figures["`power_of_choice` one job at a time, over in parallel (`mlp`)"] = ratio(
        rounds_of(serial, 10), rounds_of(config_for("mlp", folder, **choosing), 10), repeats
    )
    small = going_on(100, 1000, ten_lines)
    for name, sizes in (("100,000 clients", (100_000, 1000)), ("a million arrivals", (100, 10**6))):
        title = f"an arrival of the ten-line policy at {name}, over that in a small run"
        figures[title] = ratio(going_on(*sizes, ten_lines), small, repeats)
    return figures


def topologies(folder: str, repeats: int) -> dict[str, float]:
    """Each pair has equally many jobs."""

    def work(model: str, rounds: int, clients: int = 100, mode: str = "async", **shape) -> Work:
        config = config_for(model, folder)
        config.num_clients, config.schedule.mode = clients, mode
        for name, value in shape.items():
            setattr(config.topology, name, value)
        return rounds_of(config, rounds)

    figures = {}
    for model, rounds in (("logreg", 400), ("mlp", 40)):
        star = work(model, rounds)
        for mode, share in (("sync", 10), ("async", 1)):
            tree = work(model, rounds // share, edges=10, cloud_mode=mode)
            name = f"a job under 10 edges, with the cloud in {mode} mode, over the star (`{model}`)"
            figures[name] = ratio(tree, star, repeats)
    few, many = work("logreg", 100, graph="ring"), work("logreg", 1, 10_000, graph="ring")
    figures["a job of `adpsgd` among 100 peers, over the star"] = ratio(
        few, work("logreg", 1000), repeats
    )
    figures["the same among 10,000, over 100"] = ratio(many, few, repeats)
    ring = work("logreg", 30, mode="sync", graph="ring")
    for name, other in {
        "on a ring of 3,000": work("logreg", 1, 3000, "sync", graph="ring"),
        "with 20 neighbours for each of 100": work(
            "logreg", 30, 100, "sync", graph="regular", degree=20
        ),
    }.items():
        figures[f"a job of `dsgd` {name}, over a ring of 100"] = ratio(other, ring, repeats)
    sim = afl.build(config_for("logreg", folder, **{"topology.graph": "ring"}))
    state = advance(sim, sim.init(), 5)
    held = {id(array): array.nbytes for array in jax.tree.leaves(state)}
    model = sum(array.nbytes for array in jax.tree.leaves(state.params))
    return figures | {"models held by `adpsgd`, for each peer": sum(held.values()) / model / 100}


if __name__ == "__main__":
    job.report(**globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3])))
