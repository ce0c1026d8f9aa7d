"""Edge servers under a cloud, against formulas, the star, and an event loop in float64."""

import heapq
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Quadratics, assert_close, generated, small_config

import afl_sim as afl
from afl_sim import algorithms
from afl_sim.aggregators import Aggregator, transforms
from afl_sim.timing import latency

HALF = afl.Client(steps=1, batch_size=1, learning_rate=0.5)
CLIENT = afl.Client(steps=2, batch_size=1, learning_rate=0.1)
PROBLEM = Quadratics.random(7)
MEMBERS, OWNERS = [[0, 2, 5], [1, 3], [4, 6]], [0, 1, 0, 1, 2, 0, 2]
TIMES = np.random.default_rng(3).uniform(0.5, 3, 7)


def scalars(*pairs):
    a, c = np.array(pairs, float).T[..., None]
    return Quadratics(a, c, np.ones(len(pairs), int))


def after(sim, rounds):
    return sim.run(sim.init(), rounds)[0]


def trained(x, client, rate=0.1):
    for _ in range(2):
        x = x - rate * PROBLEM.a[client] * (x - PROBLEM.c[client])
    return x


def test_two_edge_rounds_give_the_oracle_and_not_two_flat_rounds():
    problem, parts = (
        scalars((1, 0), (2, 4), (1, 8)),
        (generated("sync", 3, 3), algorithms.fedavg(HALF)),
    )
    state = after(problem.simulation(*parts, topology=afl.Topology(edges=2, edge_rounds=2)), 1)
    assert_close([state.params, state.node_params(0), state.node_params(1)], [11 / 3, 2.5, 6])
    assert_close(after(problem.simulation(*parts), 2).params, 32 / 9)


@pytest.mark.parametrize(("name", "steps"), [("fedavg", 2), ("plain", 1)])
def test_one_edge_round_is_a_flat_round_on_unequal_edges(name, steps):
    """One step of `plain` is linear in its scale, which at an edge follows that edge's sizes."""
    parts = generated("sync", 7, 7), getattr(algorithms, name)(CLIENT.replace(steps=steps))
    tree = PROBLEM.simulation(*parts, topology=afl.Topology(edges=OWNERS))
    assert_close(after(tree, 4).params, after(PROBLEM.simulation(*parts), 4).params)


def test_plain_at_the_cloud_weighs_the_edges_by_their_examples():
    parts = generated("sync", 7, 7), algorithms.fedavg(CLIENT)
    tree = PROBLEM.simulation(*parts, topology=afl.Topology(edges=OWNERS, cloud_algorithm="plain"))
    assert_close(after(tree, 3).params, after(PROBLEM.simulation(*parts), 3).params)


ALONE = {
    "async": {"schedule__dropout": 0.2, "client__learning_rate_decay": 0.8},
    "absences": {"schedule__availability": "day_night", "schedule__period": 3.0},
    "deadline": {"schedule__mode": "sync", "schedule__deadline": 1.0, "algorithm__name": "median"},
    "bandwidth": {"schedule__upload": [1e2, 1e3] * 3, "schedule__latency_per_step": True},
    "weights": {"schedule__mode": "sync", "schedule__sampling": "size", "schedule__buffer_size": 2},
    "attack": {"attack__name": "alie", "schedule__mode": "sync", "algorithm__name": "scaffold"},
    "oort": {"schedule__policy": "oort", "schedule__buffer_size": 2},
    "losses": {"schedule__policy": "oort", "schedule__utility": "mean"},
    "port": {
        "algorithm__name": "port",
        "algorithm__staleness_bound": 1,
        "schedule__buffer_size": 2,
    },
    "ringleader": {"algorithm__name": "ringleader"},
    "async_diloco": {"algorithm__name": "async_diloco", "client__steps": 4},
    "heterofl": {"algorithm__name": "heterofl", "model__name": "mlp"},
}


@pytest.mark.parametrize(
    "case",
    [k if k in ("async", "oort") else pytest.param(k, marks=pytest.mark.slow) for k in ALONE],
)
@pytest.mark.long_cases("heterofl", "ringleader", "async_diloco")
def test_a_single_edge_is_the_star_in_its_times_too(case, tmp_path):
    found = []
    for edges in (None, 1):
        config = small_config(tmp_path, **ALONE[case], topology__edges=edges, eval_totals=True)
        config.execution.compiled = False
        sim = afl.build(config)
        state, rows = sim.run(sim.init(), 7)
        names = "arrivals", "time", "test_loss", "train_loss", "staleness_mean", "jobs_lost"
        found.append((state.params, [[row[name] for name in names] for row in rows]))
    assert_close(*found, 1e-4)


def by_hand(edge_mode, cloud_mode, keeps, rounds, delays=(0.3, 1.1, 0.05), every=2):
    """FedAvg at both levels, with all of a sync edge's clients or two arrivals in a round."""
    cloud, found, reports, order = np.zeros(3), [], [], itertools.count()
    models, bases, buffers, queues = [cloud] * 3, [cloud] * 3, [[], [], []], [[], [], []]
    made, is_held, idle = [0] * 3, [True] * 3, [list(clients) for clients in MEMBERS]
    sizes = [PROBLEM.sizes[clients].sum() for clients in MEMBERS]
    upcoming = [(delay, next(order), "reply", edge, cloud) for edge, delay in enumerate(delays)]
    heapq.heapify(upcoming)

    def later(wait, *what):
        heapq.heappush(upcoming, (now + wait, next(order), *what))

    def start(edge):
        while idle[edge]:
            client = idle[edge].pop()
            later(
                TIMES[client], "job", edge, (client, trained(models[edge], client) - models[edge])
            )

    while len(found) < rounds:
        now, _, kind, edge, content = heapq.heappop(upcoming)
        if kind == "report":
            reports.append((edge, content))
            if cloud_mode == "async" or len(reports) == 3:
                edges, changes = zip(*reports, strict=True)
                cloud = cloud + np.average(changes, 0, [sizes[edge] for edge in edges])
                found, reports = [*found, (now, cloud)], []
                for edge in edges:
                    later(delays[edge], "reply", edge, cloud)
            continue
        if kind == "reply":
            models[edge] = bases[edge] = content + (keeps or 0) * (models[edge] - content)
            made[edge] = 0
            if is_held[edge]:
                is_held[edge] = False
                start(edge)
        else:
            queues[edge].append(content)
        while queues[edge] and not is_held[edge]:
            buffers[edge].append(job := queues[edge].pop(0))
            idle[edge].append(job[0])
            if edge_mode == "async":
                start(edge)
            if len(buffers[edge]) == (2 if edge_mode == "async" else len(MEMBERS[edge])):
                clients, deltas = zip(*buffers[edge], strict=True)
                models[edge] = models[edge] + np.average(deltas, 0, PROBLEM.sizes[list(clients)])
                buffers[edge], made[edge] = [], made[edge] + 1
                if made[edge] == every:
                    later(delays[edge], "report", edge, models[edge] - bases[edge])
                    is_held[edge] = keeps is None
                if not is_held[edge]:
                    start(edge)
    return found


@pytest.mark.parametrize("keeps", [None, pytest.param(0.75, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cloud_mode", ["sync", "async"])
@pytest.mark.parametrize("edge_mode", ["sync", "async"])
def test_each_pair_of_modes_follows_an_event_loop_in_float64(edge_mode, cloud_mode, keeps):
    size = 7 if edge_mode == "sync" else 2
    schedule = generated(edge_mode, 7, size, mean_latencies=TIMES, latency=latency.constant())
    link = {"edge_latency": [0.1, 1.0, 0.0], "edge_bandwidth": [60, 120, 240]}  # for 12 bytes
    topology = afl.Topology(
        edges=OWNERS, edge_rounds=2, cloud_mode=cloud_mode, edge_keeps=keeps, **link
    )
    options = {"topology": topology, "execution": afl.Execution(compiled=False)}
    sim = PROBLEM.simulation(schedule, algorithms.fedavg(CLIENT), **options)
    found = [(row["time"], state.params) for state, row in sim.stream(sim.init(), 9) if row]
    assert_close(found, by_hand(edge_mode, cloud_mode, keeps, 9))


def test_fedat_weighs_the_fast_edge_by_the_slow_ones_reports():
    schedule = generated("sync", 2, 2, mean_latencies=[3.5, 1], latency=latency.constant())
    algorithm = algorithms.fedat(HALF.replace(learning_rate=1), mu=0)
    sim = scalars((1, 4), (1, 0)).simulation(schedule, algorithm, topology=afl.Topology(edges=2))
    state, rows = sim.run(sim.init(), 4)
    assert [row["time"] for row in rows] == [1, 2, 3, 3.5]
    assert_close([state.node_params(0), state.node_params(1), state.params], [0, 4, 3])


def test_halos_follows_its_authors_equations():
    def nesterov(rate, beta, delay):
        total, moment = 0, 0
        for count in itertools.count(1):
            delta = yield
            total, step = total + delta, delta / delay
            if count % delay == 0:
                total, moment = 0, beta * moment + total / delay
                step = step + beta * moment
            yield rate * step

    def stepped(rule, delta):
        next(rule)
        return rule.send(delta)

    schedule = afl.timing.asynchronous(afl.timing.Clocks(7, seed=4), 1, reply="after")
    topology = afl.Topology(edges=OWNERS, edge_latency=0.7)
    sim = PROBLEM.simulation(schedule, algorithms.halos(CLIENT), topology=topology)
    rules, at_cloud = [nesterov(3.2, 0.9, 16) for _ in MEMBERS], nesterov(0.3, 0.5, 2)
    cloud = np.zeros(3)
    models, bases, replies, starts = [cloud] * 3, [cloud] * 3, [cloud] * 3, [cloud] * 7
    counts, sent = [0] * 3, {}
    for event in itertools.takewhile(lambda event: event.round <= 5, sim.schedule):
        if event.link == "clients":
            edge, start = OWNERS[event.client], starts[event.client]
            models[edge] = models[edge] + stepped(rules[edge], trained(start, event.client) - start)
            starts[event.client], counts[edge] = models[edge], counts[edge] + 1
            if counts[edge] == 32:
                sent[edge] = event.time, models[edge] - bases[edge]
        elif event.link == "up":
            time, change = sent.pop(event.client)
            assert event.time == pytest.approx(time + 0.7)
            cloud = replies[event.client] = cloud + stepped(at_cloud, change)
        else:
            edge = event.receiver
            models[edge] = bases[edge] = 0.75 * models[edge] + 0.25 * replies[edge]
            counts[edge] = 0
    assert_close(after(sim, 5).params, cloud, 1e-4)


def test_a_rule_counts_its_edges_clients_from_0_and_a_transform_does_not():
    def add(rows, memory, update, arrival):
        return rows.at[arrival.client].set(update.delta[0]), memory

    rule = Aggregator(lambda x, edge: jnp.zeros(edge.num_clients), add, lambda s, x, key: (x, s))
    rule = afl.aggregators.transformed(rule, lambda delta, arrival: 0 * delta + arrival.client)
    topology = afl.Topology(edges=OWNERS)
    sim = PROBLEM.simulation(
        generated("sync", 7, 7), afl.Algorithm(CLIENT, rule), topology=topology
    )
    states = [after(sim, 1).nodes["edges"].get(edge)["aggregator"] for edge in range(3)]
    assert [rows[kind].tolist() for kind, rows in states] == MEMBERS


def test_any_aggregator_runs_at_the_cloud_and_attackers_stay_behind_their_edge():
    topology = afl.Topology(edges=OWNERS, cloud_algorithm="median")
    attack = afl.Attack("sign_flip", [3], 50.0)
    parts = generated("sync", 7, 7), algorithms.fedavg(CLIENT)
    deltas = np.array([trained(np.zeros(3), i) * (-50 if i == 3 else 1) for i in range(7)])
    edges = [np.average(deltas[clients], 0, PROBLEM.sizes[clients]) for clients in MEMBERS]
    sim = PROBLEM.simulation(*parts, topology=topology, attack=attack)
    assert_close(after(sim, 1).params, np.median(edges, 0))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_attacker_sees_the_updates_of_its_own_edge(mode):
    def add(rows, memory, update, arrival):
        return rows, update.delta

    rule = Aggregator(lambda x, _: (), add, lambda s, x, key: (x, s), init_memory=lambda x: x)
    parts = generated(mode, 7, 7, rate_sigma=0), afl.Algorithm(CLIENT, rule)
    options = {"topology": afl.Topology(edges=OWNERS), "attack": afl.Attack("mimic", [6])}
    assert_close(after(PROBLEM.simulation(*parts, **options), 8).memory(6), trained(np.zeros(3), 4))


def test_bytes_are_counted_for_each_kind_of_link():
    halved = algorithms.fedavg(CLIENT).aggregator, transforms.top_k(0.3)  # 8 bytes, of 12
    parts = generated("sync", 7, 2), afl.Algorithm(CLIENT, afl.aggregators.transformed(*halved))
    topology = afl.Topology(edges=3, edge_rounds=4)
    sim = PROBLEM.simulation(*parts, topology=topology, count_bytes=True)
    row, jobs, reports = sim.run(sim.init(), 5)[1][-1], 5 * 3 * 4 * 2, 5 * 3
    assert (row["bytes_clients"], row["bytes_cloud"]) == (20 * jobs, 24 * reports)
    assert (row["bytes_up"], row["bytes_down"]) == (8 * jobs + 12 * reports, 12 * (jobs + reports))


def test_clients_keep_their_speeds_and_absences_under_edges():
    windows = [[(client, 4 * client + 20)] for client in range(7)]
    clocks = {
        "latency": latency.constant(),
        "availability": afl.timing.availability.windows(windows),
    }
    parts = generated("async", 7, 1, **clocks), algorithms.fedbuff(CLIENT)
    topology = afl.Topology(edges=OWNERS, cloud_mode="async")

    def arrivals(sim):
        return sorted((e.client, round(e.time, 9)) for e in sim.schedule if e.link == "clients")

    found = arrivals(PROBLEM.simulation(*parts, topology=topology))
    assert found == arrivals(PROBLEM.simulation(*parts))
    assert len(found) > 100


def test_a_deadline_runs_from_the_clouds_reply():
    clocks = afl.timing.Clocks(4, mean_latencies=[1, 9, 1, 9], latency=latency.constant())
    parts = afl.timing.synchronous(clocks, 4, deadline=2), algorithms.fedavg(CLIENT)
    sim = Quadratics.random(4).simulation(*parts, topology=afl.Topology(edges=2, edge_latency=5))
    assert sim.schedule.statistics(3).commit_time.tolist() == [12, 24, 36]


def test_a_policy_probes_and_hears_of_its_own_edge():
    heard = []

    def policy(server):
        while True:
            probed = yield server.probe([0])
            server.take(job := (yield server.wait() if server.start(0) else None))
            losses, messages = (yield server.losses([job])), (yield server.messages([job]))
            heard.append((server.num_clients, server.version, probed[0], losses[0], messages[0]))
            server.commit()

    client = HALF.replace(send=lambda params, state, local: local.client)
    schedule = afl.timing.custom(afl.timing.Clocks(3), policy, 1)
    topology = afl.Topology(edges=[0, 0, 1], edge_rounds=2)
    sim = scalars((1, 2), (1, 0), (1, 8)).simulation(
        schedule, algorithms.fedavg(client), topology=topology
    )
    after(sim, 2)
    cloud = (2 * 1.5 + 6) / 3
    for count, first, center in ((2, 0, 2), (1, 2, 8)):
        losses = [(x - center) ** 2 / 2 for x in (0, center / 2, cloud)]
        expected = {(count, version, loss, loss, first) for version, loss in enumerate(losses)}
        assert expected <= set(heard)


def test_an_edges_rule_takes_new_settings_when_a_state_goes_on():
    def simulation(rate):
        rule = afl.aggregators.mean(optax.inject_hyperparams(optax.sgd)(rate), divisor="buffer")
        parts = generated("sync", 7, 7), afl.Algorithm(CLIENT, rule)
        return PROBLEM.simulation(*parts, topology=afl.Topology(edges=3))

    state = after(simulation(0.5), 1)
    assert_close(simulation(0.0).run(state, 2)[0].params, state.params)


@pytest.mark.slow
def test_vmap_and_grad_reach_the_clouds_rate():
    schedule = afl.timing.asynchronous(afl.timing.Clocks(7), 1, reply="after")

    def simulation(rate):
        algorithm = algorithms.halos(CLIENT, cloud_learning_rate=rate)
        return PROBLEM.simulation(
            schedule, algorithm, topology=afl.Topology(edges=2, edge_rounds=3)
        )

    sim = simulation(0.3)

    def loss(rate):
        algorithm = algorithms.halos(CLIENT, cloud_learning_rate=rate)
        return sim.scan(sim.plan(5), algorithm=algorithm)[1]["test_loss"][-1]

    low, high = (each.evaluate(after(each, 5))["test_loss"] for each in map(simulation, (0.4, 0.6)))
    found, slopes = jax.vmap(jax.value_and_grad(loss))(jnp.array([0.4, 0.5, 0.6]))
    assert_close(found[::2], np.array([low, high]))
    assert slopes[1] == pytest.approx((high - low) / 0.2, rel=0.02)


def test_a_sync_cloud_ends_with_an_edge_whose_clients_have_left():
    windows = afl.timing.availability.windows([[(0, np.inf)]] * 2 + [[(0, 5)]] * 2)
    clocks = {"rate_sigma": 0, "latency": latency.constant(), "availability": windows}
    parts = generated("sync", 4, 4, **clocks), algorithms.fedavg(CLIENT)
    sim = Quadratics.random(4).simulation(*parts, topology=afl.Topology(edges=2, edge_keeps=0.5))
    assert [e.time for e in itertools.islice(sim.schedule, 999) if e.committed] == [1, 2, 3, 4]
    assert sim.schedule.event(999) is None


def test_a_job_that_ends_while_its_edge_waits_keeps_its_end():
    ends = []

    def policy(server):
        server.start(0), server.start(1)
        while job := (yield server.wait()):
            ends.append((job.end_time, server.time, server.take(job)))
            server.commit()

    windows = afl.timing.availability.windows([[(0, 8)]] * 2)
    clocks = afl.timing.Clocks(
        2, mean_latencies=[1, 2], latency=latency.constant(), availability=windows
    )
    parts = afl.timing.custom(clocks, policy, 1), algorithms.fedavg(CLIENT)
    sim = Quadratics.random(2).simulation(*parts, topology=afl.Topology(edges=1, edge_latency=3))
    ends.clear()
    list(sim.schedule)
    assert ends == [(4, 4, True), (5, 10, True)]


def test_area_under_a_sync_cloud_finds_the_optimum_of_all_clients():
    parts = generated("async", 7, 2, rate_sigma=0.3), algorithms.area(CLIENT.replace(steps=1))
    sim = PROBLEM.simulation(*parts, topology=afl.Topology(edges=OWNERS), eval_every=999)
    weights = PROBLEM.a * PROBLEM.sizes[:, None]
    assert_close(after(sim, 300).params, np.average(PROBLEM.c, 0, weights), 1e-4)
