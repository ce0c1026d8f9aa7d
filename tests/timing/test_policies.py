"""Policies, written as users would write them."""

import functools
import itertools
import math
import pickle
import random

import jax.numpy as jnp
import numpy as np
import pytest
import reference_server
from helpers import (
    Quadratics,
    assert_close,
    assert_same_bits,
    assert_same_run,
    refused,
    rows,
    small_config,
    small_flags,
    steps,
    succeeds,
    summary,
    through_checkpoint,
)

import afl_sim as afl
from afl_sim.base.logs import EMPTY
from afl_sim.simulation import inspection
from afl_sim.timing import policies
from afl_sim.timing.events import ARRIVE, COMMIT
from afl_sim.timing.server import play
from afl_sim.timing.timeline import spans
from afl_sim.timing.workload import Workload

pytestmark = pytest.mark.slow

PROBLEM = Quadratics.random(8)
CLIENT = afl.Client(steps=5, batch_size=2, learning_rate=0.05)
MEANS = np.array([1, 1, 1.37, 2, 2.71, 3.14, 4.67, 9.1])
AWAY = [(math.inf, math.inf)] * 5 + [(0, 2.5), (3, 8), (10, 12)]
SHARED = afl.Execution(cache=afl.KernelCache())


def ten_lines(server, size=None):
    for client in range(server.num_clients):
        server.start(client)
    while True:
        job = yield server.wait()
        server.take(job)
        server.start(job.client)
        if server.buffered == (size or server.buffer_size):
            server.commit()


def on_the_hour(server):
    """Holds updates back, and takes the newest three at fixed times."""
    for client in range(server.num_clients):
        server.start(client, steps=2 + client)
    for hour in itertools.count(1):
        ended = []
        while job := (yield server.wait(until=1.7 * hour)):
            ended.append(job)
        for job in ended[-3:]:
            server.take(job)
        server.commit()
        for job in ended:
            server.start(job.client)


def when_surprised(server):
    """An arrival's own loss decides whether it ends the round."""
    last = 0
    for client in server.draw(4):
        server.start(client)
    while True:
        job = yield server.wait()
        if server.take(job):
            (loss,) = yield server.losses([job])
            if loss > last or server.buffered == server.buffer_size:
                server.commit()
                last = (yield server.probe([job.client, 0])).mean()
        for client in server.draw(4 - len(server.running)):
            server.start(client, steps=3 if last > 1.5 else None)


def at_random(server):
    ended, taken, rng = [], [], server.rng
    while True:
        for client in server.draw(int(rng.integers(not server.running, 3))):
            ended = [job for job in ended if job.client != client]
            server.start(client, [None, 1, 7, 20][rng.integers(4)])
        job = yield server.wait(server.time + rng.random() if rng.random() < 0.3 else None)
        ended += [job] * bool(job)
        while ended and rng.random() < 0.7 and server.buffered < server.buffer_size:
            taken += [job := ended.pop(rng.integers(len(ended)))] * server.take(job)
        if server.running and rng.random() < 0.2:
            server.cancel(*[server.running[0]] * (rng.random() < 0.7))
        for _ in range(2):
            losses = [rng.random()]
            if taken and rng.random() < 0.3:
                losses = yield server.losses([taken[rng.integers(len(taken))], taken[-1]])
            elif rng.random() < 0.2:
                losses = yield server.probe(rng.integers(8, size=2))
            if 10 * sum(losses) % 1 < 0.3:
                server.commit()


CUSTOM = [ten_lines, on_the_hour, when_surprised]
CHECKED_ELSEWHERE = ("async_diloco", "basgd", "malenia", "port", "ringleader")  # with their rules
BUNDLED = [getattr(policies, name) for name in policies.__all__ if name not in CHECKED_ELSEWHERE]


def simulation(policy, algorithm=None, seed=0, execution=SHARED, **options):
    windows = [[(0, leaves), (returns, math.inf)] for leaves, returns in AWAY]
    clocks = afl.timing.Clocks(
        8,
        mean_latencies=MEANS,
        latency=afl.timing.latency.constant(),
        availability=afl.timing.availability.windows(windows),
        dropout=0.15,
        seed=seed,
    )
    algorithm = algorithm or afl.algorithms.fedbuff(CLIENT)
    schedule = afl.timing.custom(clocks, policy, 3)
    return PROBLEM.simulation(schedule, algorithm, execution=execution, **options)


@pytest.mark.parametrize(
    ("policy", "seed"),
    [*((policy, 0) for policy in CUSTOM + BUNDLED), *((at_random, seed) for seed in range(12))],
)
def test_times_and_losses_are_those_of_a_plain_server(policy, seed):
    recorder = reference_server.Recorder(policy)
    sim = simulation(recorder, seed=seed)
    _, found = sim.run(sim.init(), 15)
    plain = reference_server.Server(PROBLEM, MEANS, AWAY, 3, 5, 2, 0.05, recorder.longest())
    expected = np.array(plain.run(policy, 15))
    found = np.array(
        [[r[k] for k in ("arrivals", "time", "test_loss", "train_loss")] for r in found]
    )
    assert found.shape == expected.shape == (15, 4)
    np.testing.assert_allclose(found[:, :2], expected[:, :2], rtol=1e-12)
    np.testing.assert_allclose(found[:, 2:], expected[:, 2:], rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"dropout": 0.3}, {"latency": afl.timing.latency.constant(), "rate_sigma": 0}]
)
def test_the_ten_lines_are_async_mode(options):
    clocks = afl.timing.Clocks(30, **options)
    custom, built_in = afl.timing.custom(clocks, ten_lines, 5), afl.timing.asynchronous(clocks, 5)
    assert list(itertools.islice(custom, 500)) == list(itertools.islice(built_in, 500))


@pytest.mark.parametrize(
    ("policy", "name"),
    [(at_random, "scaffold"), (when_surprised, "median"), (policies.oort, "ditto")],
)
def test_every_way_of_running_agrees(policy, name, tmp_path):
    algorithm = getattr(afl.algorithms, name)(CLIENT)
    sim = simulation(policy, algorithm)
    end, expected = sim.run(sim.init(), 8)
    states = [sim.init()]
    while states[-1].version < 8:
        state, event = sim.step(states[-1])
        assert event.committed == (state.version > states[-1].version)
        states.append(state)
    assert_same_bits(states[-1].params, end.params)
    assert (
        inspection.row(sim, states[-1]).items()
        >= {
            k: expected[-1][k]
            for k in ("arrivals", "time", "staleness_mean", "staleness_max", "live_versions")
        }.items()
    )
    fresh = simulation(policy, algorithm)
    for other, cut in (
        (sim, states[0]),
        (sim, pickle.loads(pickle.dumps(states[2]))),
        (fresh, through_checkpoint(fresh, states[len(states) // 2], tmp_path)),
    ):
        assert other.run(cut, 8 - cut.version)[1] == expected[cut.version :]
    batched = simulation(policy, algorithm, execution=afl.Execution(4, batched=True))
    state, _ = batched.run(batched.init(), 8)
    assert (state.arrivals, state.time) == (end.arrivals, end.time)
    assert_close(state.params, end.params)


def test_branches_with_other_losses_have_their_own_schedules():
    sim = simulation(when_surprised)
    fork = steps(sim, sim.init(), 4)

    def edited(sim):
        update, _ = sim.client_step(fork)
        return sim.server_step(fork, update.replace(delta=update.delta + 9, loss=update.loss + 99))

    branches = [steps(sim, fork, 1), edited(sim)]
    for _ in range(10):
        branches = [sim.step(state)[0] for state in branches]
    assert branches[0].time != branches[1].time
    for branch, begin in zip(branches, (lambda fresh: steps(fresh, fork, 1), edited), strict=True):
        alone = simulation(when_surprised)
        assert_same_bits(steps(alone, begin(alone), 10).params, branch.params)


@pytest.mark.parametrize("policy", [on_the_hour, at_random])
def test_no_round_is_made_after_the_time_limit(policy):
    sim = simulation(policy)
    _, whole = sim.run(sim.init(), 12)
    for row in whole[1:]:
        limit = row["time"] - 1e-6
        assert sim.run(sim.init(), time=limit)[1] == [r for r in whole if r["time"] <= limit]


def test_a_buffered_function_sees_exactly_the_round_with_its_times():
    def reduce(deltas, arrivals):
        return jnp.array([len(deltas), arrivals.time.sum(), arrivals.size.min() > 0], float)

    inner = afl.aggregators.transformed(afl.aggregators.buffered(reduce), lambda delta, _: delta)
    sim = simulation(at_random, afl.Algorithm(CLIENT, inner))
    state, found = sim.run(sim.init(), 9)
    assert len(set(np.diff([row["arrivals"] for row in found]))) > 1
    assert_close(
        state.params,
        np.array([state.arrivals, sim.schedule.given(state.answers).statistics(9).time.sum(), 9]),
    )


@pytest.mark.parametrize("name", ["median", "trimmed_mean", "krum", "ca2fl", "fedavg", "fadas"])
def test_a_short_round_is_that_of_a_smaller_buffer(name):
    in_threes = functools.partial(ten_lines, size=3)
    clocks, make = afl.timing.Clocks(8), getattr(afl.algorithms, name)
    smaller = {"trimmed_mean": {"trim": 0}, "krum": {"byzantine": 0}}.get(name, {})
    short = PROBLEM.simulation(afl.timing.custom(clocks, in_threes, 7), make(CLIENT))
    full = PROBLEM.simulation(afl.timing.asynchronous(clocks, 3), make(CLIENT, **smaller))
    assert_close(*(sim.run(sim.init(), 4)[0].params for sim in (short, full)))


def test_chosen_steps_take_the_first_batches_of_the_epochs():
    def sim_of(client, count):
        def policy(server):
            server.start(0, count)
            server.take((yield server.wait()))

        examples = {"y": np.arange(5, dtype=np.float32)}
        task = afl.Task(lambda key: jnp.zeros(()), lambda x, batch, key: (x - batch["y"]) ** 2)
        schedule = afl.timing.custom(afl.timing.Clocks(1), policy, 1)
        data = afl.Data(examples, examples, [0] * 5)
        return afl.Simulation(task, data, schedule, afl.algorithms.fedavg(client))

    client = afl.Client(epochs=1, batch_size=2)
    sims = sim_of(client, 6), sim_of(client.replace(epochs=2), None), sim_of(client, 4)
    six, two_epochs, four = (sim.client_step(sim.init())[0] for sim in sims)
    assert (six.steps, four.steps) == (6, 4) and six.delta == two_epochs.delta


def played(policy, count=8, cap=3, client=CLIENT, **clocks):
    clocks = {"mean_latencies": MEANS, "latency": afl.timing.latency.constant()} | clocks
    schedule = afl.timing.custom(afl.timing.Clocks(count, **clocks), policy, cap)
    return PROBLEM.simulation(schedule, afl.algorithms.fedavg(client), execution=SHARED)


def test_power_of_choice_trains_those_with_the_highest_loss():
    sim = played(functools.partial(policies.power_of_choice, candidates=8))
    state = sim.init()
    for _ in range(4):
        losses = (PROBLEM.a * (np.array(state.params) - PROBLEM.c) ** 2).sum(axis=1)
        assert set(np.flatnonzero(state.asm.lookup >= 0)) == set(np.argsort(-losses)[:3])
        state, _ = sim.run(state, 1)


@pytest.mark.parametrize(("given", "preferred"), [(2.5, 2.5), (None, 1.37)])
def test_oort_explores_everyone_and_then_follows_its_utility(given, preferred):
    """Of eight durations, the 30th percentile is the third. A job sees two examples at most."""
    short = CLIENT.replace(steps=1)
    sim = played(
        functools.partial(policies.oort, preferred_duration=given, utility="mean"), client=short
    )
    state, reward, last = sim.init(), np.zeros(8), np.zeros(8)
    while state.version < 12:
        if state.version >= 6 and not state.arrivals % 3:
            bonus = np.sqrt(0.1 * np.log(state.version + 1) / last)
            utility = (reward - reward.min()) / np.ptp(reward) + bonus
            best = np.argsort(-utility * np.minimum(1, preferred / MEANS) ** 2)[:3]
            assert last.all() and set(np.flatnonzero(state.asm.lookup >= 0)) == set(best)
        update, event = sim.client_step(state)
        reward[event.client] = min(PROBLEM.sizes[event.client], 2) * update.loss
        last[event.client], state = state.version + 1, sim.server_step(state, update)


def test_oort_ranks_by_the_root_mean_square_of_the_losses():
    """Client 0's are 3 and 3, and client 1's are 0 and 5: a lower mean, but more in squares."""
    examples = {"x": np.array([3.0, 3, 0, 5, 1, 1])}
    task = afl.Task(lambda key: np.zeros(()), lambda z, batch, key: batch["x"] + 0 * z)
    data = afl.Data(examples, examples, [0, 0, 1, 1, 2, 2])

    def favourite(**options):
        clocks = afl.timing.Clocks(3, mean_latencies=[1] * 3, latency=afl.timing.latency.constant())
        schedule = afl.timing.custom(clocks, functools.partial(policies.oort, **options), 1)
        sim = afl.Simulation(task, data, schedule, afl.algorithms.fedavg(afl.Client(epochs=1)))
        state, _ = sim.run(sim.init(), 30)
        return np.bincount(
            [sim.schedule.given(state.answers).event(i).client for i in range(29)]
        ).argmax()

    assert (favourite(), favourite(utility="mean")) == (1, 0)


def test_oort_explores_in_proportion_to_the_examples_that_a_job_sees():
    workload = Workload(np.array([5, 10, 1000]), np.full(3, 5), 2)

    def first(seed):
        server = afl.timing.Server(afl.timing.Clocks(3, seed=seed), 1, workload)
        next(policies.oort(server, utility="mean"))
        return server.running[0].client

    shares = np.bincount([first(seed) for seed in range(1000)]) / 1000
    np.testing.assert_allclose(shares, [0.2, 0.4, 0.4], atol=0.05)


def compass_rounds(durations, count):
    """Each round's time and clients. Client i's jobs of 4 steps take `durations[i]` in turn."""
    clocks = afl.timing.Clocks(len(durations))
    workload = Workload(np.ones(len(durations)), np.full(len(durations), 4), 1)
    server = afl.timing.Server(clocks, 9, workload)
    left = [itertools.chain(listed, itertools.repeat(1000)) for listed in durations]
    server._job_end = lambda start, client, share: start + next(left[client])
    policy = functools.partial(policies.fedcompass, min_steps=4)
    rounds, clients = [], []
    for kind, time, client, _ in play(policy, server):
        if kind == ARRIVE:
            clients.append(client)
        elif kind == COMMIT:
            rounds, clients = [*rounds, (time, clients)], []
        if len(rounds) == count:
            return rounds


@pytest.mark.parametrize(
    ("durations", "expected"),
    [
        # 0 and 1 form a group that is due from 8 to 10. Client 2's group, and then the first
        # update of 3, commit while 0 waits for 1.
        (
            [[4, 1], [4, 5], [4.5, 2], [7]],
            [(4, [0]), (4, [1]), (4.5, [2]), (6.5, [2]), (7, [3]), (9, [0, 1])],
        ),
        # 1 misses the latest time of 10, and goes with the next group.
        ([[4, 3, 2], [4, 7]], [(4, [0]), (4, [1]), (10, [0]), (12, [1, 0])]),
        # Nobody comes by 10, so there is no round. Both are late, and form the next groups.
        ([[4, 7, 3], [4, 8]], [(4, [0]), (4, [1]), (14, [0, 1, 0])]),
    ],
)
def test_fedcompass_commits_a_groups_own_updates_and_the_late_ones(durations, expected):
    assert compass_rounds(durations, len(expected)) == expected


def test_fedcompass_makes_groups_arrive_together():
    means = [1, 2, 2, 2, 4, 4, 4, 4]
    sim = played(functools.partial(policies.fedcompass, max_steps=20), cap=8, mean_latencies=means)
    events = list(itertools.islice(sim.schedule, 80))
    assert all(event.committed for event in events if not event.job)
    # Once the speeds are known, all arrive in each round, after the fastest's 20 steps.
    assert {(e.client, e.steps or 5) for e in events[-16:]} == set(enumerate(20 // np.array(means)))
    assert np.diff(sim.schedule.statistics(40).commit_time)[-5:] == pytest.approx([4] * 5)
    assert [event.staleness for event in events[-16:]] == [0] * 16


def test_ringmaster_restarts_a_job_when_its_staleness_reaches_the_limit():
    schedule = played(functools.partial(policies.ringmaster, restart_staleness=2)).schedule
    version, found = 0, {"arrived": set(), "discarded": set(), "running": set()}
    for span in spans(schedule, 60):
        version += span.outcome == "committed"
        found.get(span.outcome, set()).add(version - span.start_version)
    assert (found["arrived"], found["discarded"]) == ({0, 1}, {2})


@pytest.mark.parametrize("policy", BUNDLED)
def test_bundled_policies_wait_for_clients_and_end_without_them(policy):
    windows = afl.timing.availability.windows([[(5, 20), (40, 60)]] * 8)
    sim = played(policy, availability=windows, dropout=0.3)
    _, found = sim.run(sim.init(), 1000)
    assert found[0]["time"] > 5 and 40 < found[-1]["time"] < 100


def test_draws_are_uniform_among_the_idle_whoever_was_started_or_drawn_before():
    counts = np.zeros(6)

    def policy(server):
        server.start(5)
        for _ in range(4000):
            counts[drawn := server.draw(2)] += 1
            server.cancel(server.start(min(drawn)))
            server.cancel(server.start(0))
        yield server.wait()

    assert not list(afl.timing.custom(afl.timing.Clocks(6), policy, 1))
    np.testing.assert_allclose(counts / 4000, [0.4] * 5 + [0], atol=0.025)


MISTAKES = {
    "server.start(0); server.start(0)": "starts client 0, which is busy",
    "server.start(8)": "names the client 8, but they are 0 to 7",
    "server.start(0, steps=2.5)": "asks for 2.5 steps",
    "server.take(server.start(0))": "has not ended",
    "server.start(0); job = yield server.wait(); server.take(job); server.take(job)": "twice",
    "server.start(0); job = yield server.wait(); server.start(0); server.take(job)": "again",
    "while True: server.start(0); server.take((yield server.wait()))": "overfills the buffer",
    "server.start(0); server.take(server.wait())": r"forgets a yield: write `yield server.wait",
    "server.start(0); server.wait().client": "forgets a yield",
    "np.argmax(server.probe([0, 1]))": "yield server.probe",
    "while True: server.wait()": "forgets a yield",
    "yield server.start(0)": "yields Job",
    "while True: yield server.wait()": "waits for ever with nothing running",
    "while True: yield server.wait(until=server.time + 1)": "waits for ever",
    "server.take((yield server.wait()))": "with nothing running",
    "while True: server.start(0); yield server.wait()": "No update has been taken",
    "yield server.losses([server.start(0)])": "it has not taken",
    "server.start(0); server.cancel((yield server.wait(until=0)))": "cancels None",
    "server.time += 2": "assigns to the server",
    "server.buffer_size = 9": "assigns to the server",
    "server.probe([0]) > 1": "forgets a yield",
    "server.start(0)\n    while server.buffered < 2: pass": "never wait or take",
    "yield server.probe(3)": "not a list of clients",
}


@pytest.mark.parametrize("body", MISTAKES)
def test_a_mistake_gets_one_line(body):
    exec(f"def policy(server):\n    {body}\n    yield server.wait()", space := {"np": np})
    with pytest.raises(afl.InputError, match=MISTAKES[body]) as caught:
        list(afl.timing.custom(afl.timing.Clocks(8), space["policy"], 2))
    assert "\n" not in str(caught.value)


def test_what_cannot_be_known_yet_is_refused():
    clocks = afl.timing.Clocks(8)
    with pytest.raises(afl.InputError, match="has no yield"):
        afl.timing.custom(clocks, lambda server: None, 2).event(0)
    with pytest.raises(afl.InputError, match=r"use sim\.schedule"):
        afl.timing.custom(clocks, policies.oort, 2).event(0)
    sim = simulation(policies.oort)
    state, found = sim.run(sim.init(), 4)
    with pytest.raises(afl.InputError, match="known only after training"):
        sim.schedule.statistics(4)
    past = sim.schedule.given(state.answers).statistics(4)
    assert past.commit_time.tolist() == [row["time"] for row in found]


@pytest.mark.parametrize("policy", ["power_of_choice", "fedcompass", when_surprised])
def test_a_run_resumes_to_the_same_bytes(policy, tmp_path):
    config = small_config(tmp_path, schedule__policy=policy, schedule__buffer_size=2)
    config.stop.rounds, config.plots = 12, policy is when_surprised
    afl.run_experiment(config, tmp_path / "whole")
    assert (tmp_path / "whole/plots/timeline.png").exists() == config.plots
    config.stop.time, config.plots = rows(tmp_path / "whole")[6]["time"] - 1e-9, False
    assert afl.run_experiment(config, tmp_path / "cut").summary["reason"] == "stop.time is reached"
    config.stop.time = None
    afl.run_experiment(config, tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_policy_that_is_not_repeatable_is_caught_on_resume(tmp_path):
    unseeded = random.Random(0)

    def policy(server):
        while True:
            yield server.probe([0])
            server.start(unseeded.randrange(6))
            server.take((yield server.wait()))
            server.commit()

    config = small_config(tmp_path, schedule__policy=policy)
    afl.run_experiment(config, tmp_path / "run")
    config.stop.rounds = 12
    with pytest.raises(afl.InputError, match=r"schedule\.policy.*randomness other than its rng"):
        afl.run_experiment(config, tmp_path / "run")
    assert summary(tmp_path / "run")["round"] == 8


def test_the_command_plans_exports_and_replays_a_policy(tmp_path):
    flags, trace = small_flags(tmp_path), tmp_path / "jobs.csv"
    assert "only in training" in succeeds(*flags, "--config.schedule.policy=oort", "--dry_run")
    assert "unless schedule.policy is oort" in refused(*flags, "--config.schedule.exploration=0.5")
    flags += ["--config.stop.rounds=15", "--config.schedule.buffer_size=6"]
    compass = "--config.schedule.policy=fedcompass", "--config.schedule.max_steps=7"
    assert "in 15 rounds" in succeeds(*flags, *compass, "--dry_run", f"--export={trace}")
    succeeds(*flags, *compass, f"--workdir={tmp_path}/a")
    succeeds(*flags, f"--config.schedule.arrivals={trace}", f"--workdir={tmp_path}/b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_log_keeps_its_numbers_and_compares_their_start():
    values = np.random.default_rng(0).normal(size=700)
    log = functools.reduce(lambda log, part: log.plus(part), np.split(values, [1, 128, 500]), EMPTY)
    assert [log[i] for i in range(len(log))] == log.to_array().tolist() == values.tolist()
    other = EMPTY.plus([*values[:300], 0, *values[301:]])
    assert [n for n in range(701) if log.agrees_with(other, n)] == list(range(301))
