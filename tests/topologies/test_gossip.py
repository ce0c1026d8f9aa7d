"""Peers on a graph, against formulas and matrices in float64."""

import itertools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from helpers import Normed, Quadratics, assert_close, generated, small_config

import afl_sim as afl
from afl_sim import algorithms
from afl_sim.timing import latency
from afl_sim.topologies import graphs

CLIENT = afl.Client(steps=2, batch_size=1, learning_rate=0.1)
PROBLEM = Quadratics.random(6)
UNEVEN = nx.Graph([(0, 1), (1, 2), (2, 0), (2, 3), (3, 4), (4, 5), (5, 2), (1, 5)])
ONE_WAY = nx.DiGraph([(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 0), (0, 3), (1, 3), (4, 1)])
ABSENCES = {"dropout": 0.2, "availability": afl.timing.availability.on_off(9.0, 0.7)}


def simulation(name, graph, client=CLIENT, problem=PROBLEM, clocks=None, mix=None, **options):
    count = len(problem.sizes)
    schedule = generated("async" if name == "adpsgd" else "sync", count, count, **clocks or {})
    topology, execution = afl.Topology(graph=graph, mix=mix), afl.Execution(compiled=False)
    algorithm = getattr(algorithms, name)(client)
    return problem.simulation(
        schedule, algorithm, topology=topology, execution=execution, **options
    )


def peers(state, count=6):
    return np.array([state.node_params(peer) for peer in range(count)])


def after(sim, rounds):
    return sim.run(sim.init(), rounds)[0]


def delta(x, peer):
    return ((1 - 0.1 * PROBLEM.a[peer]) ** 2 - 1) * (x - PROBLEM.c[peer])


def metropolis(graph, present=None):
    weights = np.zeros((len(graph), len(graph)))
    for i, j in graph.subgraph(graph if present is None else present).edges:
        weights[i, j] = weights[j, i] = 1 / (1 + max(graph.degree[i], graph.degree[j]))
    return weights + np.diag(1 - weights.sum(axis=1))


def jobs_by_round(sim, rounds):
    events = itertools.takewhile(lambda event: event.round <= rounds, sim.schedule)
    jobs = (event for event in events if event.link == "clients")
    return [[e.client for e in some] for _, some in itertools.groupby(jobs, lambda e: e.round)]


def set_once(values):
    """A client whose first job ends at its row of `values`, and whose others change nothing."""

    def finish(params, state, local):
        return (local.version == 0) * (jnp.asarray(values, float)[local.client] - params), state

    return CLIENT.replace(learning_rate=0, finish=finish)


def test_dsgd_on_a_complete_graph_is_fedavg_with_equal_weights_in_its_times_too():
    problem = PROBLEM._replace(sizes=np.ones(6, int))
    star = problem.simulation(generated("sync", 6, 6), algorithms.fedavg(CLIENT))
    graph = simulation("dsgd", "complete", problem=problem)
    (flat, expected), (state, rows) = (sim.run(sim.init(), 4) for sim in (star, graph))
    assert_close(peers(state), np.tile(flat.params, (6, 1)))
    assert_close([{name: row[name] for name in expected[0]} for row in rows], expected)


def test_mixing_keeps_the_mean_and_the_columns_describe_the_peers():
    first = np.random.default_rng(0).normal(size=(6, 3))
    sim = simulation("dsgd", UNEVEN, set_once(first))
    state, rows = sim.run(sim.init(), 3)
    expected = np.linalg.matrix_power(metropolis(UNEVEN), 3) @ first
    assert_close((peers(state), state.params), (expected, first.mean(axis=0)))

    def loss(x):
        return np.average((PROBLEM.a * (x - PROBLEM.c) ** 2).sum(axis=1) / 2, 0, PROBLEM.sizes)

    columns = [rows[-1][name] for name in ("consensus", "node_loss_mean", "test_loss")]
    losses = np.mean(list(map(loss, expected))), loss(first.mean(axis=0))
    assert_close(columns, [expected.var(axis=0).sum(), *losses])


def test_dsgd_has_the_limit_of_its_formula():
    sim = simulation("dsgd", UNEVEN, CLIENT.replace(steps=1, learning_rate=0.3), eval_every=99)
    found, weights = peers(after(sim, 60)), metropolis(UNEVEN)
    for axis, (a, c) in enumerate(zip(PROBLEM.a.T, PROBLEM.c.T, strict=True)):
        matrix = np.eye(6) - weights @ np.diag(1 - 0.3 * a)
        assert_close(found[:, axis], np.linalg.solve(matrix, 0.3 * weights @ (a * c)))


def ours(own, others, weights):
    return (1 - weights.sum()) * own + weights @ others


@pytest.mark.parametrize("mix", [None, ours])
def test_dsgd_mixes_among_those_whose_jobs_arrived(mix):
    sim, models = simulation("dsgd", UNEVEN, clocks=ABSENCES, mix=mix), np.zeros((6, 3))
    for present in (rounds := jobs_by_round(sim, 12)):
        models[present] += [delta(models[peer], peer) for peer in present]
        models = metropolis(UNEVEN, present) @ models
    assert len(set(map(len, rounds))) > 2
    assert_close(peers(after(sim, 12)), models)


def test_adpsgd_takes_the_mean_and_then_adds_the_delta():
    problem = Quadratics(np.ones((2, 1)), np.array([[2.0], [0.0]]), np.ones(2, int))
    clocks = {"mean_latencies": [1, 9], "latency": latency.constant()}
    sim = simulation("adpsgd", "ring", CLIENT.replace(steps=1, learning_rate=0.5), problem, clocks)
    second = (state := sim.init()).nodes["clients"].get(1)["model"] | {"params": jnp.full(1, 4.0)}
    state, _ = sim.step(state.changed("clients", 1, {"model": second}))
    assert peers(state, 2).tolist() == [[3], [2]]


@pytest.mark.parametrize("mix", [None, lambda own, others, weights: 0.9 * own + 0.1 * others[0]])
def test_adpsgd_follows_a_loop_in_float64(mix):
    sim, share = simulation("adpsgd", UNEVEN, clocks=ABSENCES, mix=mix), 0.1 if mix else 0.5
    models, starts, partners, lost = np.zeros((6, 3)), np.zeros((6, 3)), set(), 0
    for event in itertools.takewhile(lambda event: event.round <= 30, sim.schedule):
        i, j = event.client, event.receiver
        if event.link == "restart":
            starts[j], lost = models[j], lost + 1
        elif event.link == "clients":
            models[[i, j]] += share * (models[[j, i]] - models[[i, j]])
            starts[i] = models[i] = models[i] + delta(starts[i], i)
            partners.add(frozenset((i, j)))
    assert {pair for pair in partners if len(pair) == 2} == set(map(frozenset, UNEVEN.edges))
    assert lost > 20
    assert any(len(pair) == 1 for pair in partners)
    state = after(sim, 30)
    assert_close((peers(state), state.params), (models, models.mean(axis=0)))


def test_an_offline_peer_is_nobodys_partner():
    online = afl.timing.availability.windows([[(0, np.inf)]] * 2 + [[(0, 3)]] + [[(0, np.inf)]] * 3)
    events = list(
        itertools.islice(
            simulation("adpsgd", UNEVEN, clocks={"availability": online}).schedule, 999
        )
    )
    assert (
        0 < max(e.time for e in events if e.link == "clients" and 2 in (e.client, e.receiver)) < 3
    )
    assert events[-1].time > 20


def test_sgp_has_the_exact_mean_after_log2_n_rounds():
    first = np.random.default_rng(0).normal(size=(8, 3))
    sim = simulation("sgp", "exponential", set_once(first), Quadratics.random(8))
    assert np.ptp(peers(after(sim, 2), 8), axis=0).min() > 0.01
    assert_close(peers(after(sim, 3), 8), np.tile(first.mean(axis=0), (8, 1)))


@pytest.mark.parametrize("mix", [None, pytest.param(ours, marks=pytest.mark.slow)])
def test_sgp_is_push_sum_on_a_directed_graph_with_absences(mix):
    sim = simulation("sgp", ONE_WAY, clocks=ABSENCES, mix=mix)
    x, w = np.zeros((6, 3)), np.ones((6, 1))
    for round, present in enumerate(jobs_by_round(sim, 12)):
        x[present] += [delta(x[peer] / w[peer], peer) for peer in present]
        columns = np.eye(6)
        for i in present:
            turns = [j % 6 for j in range(i + 1, i + 6) if ONE_WAY.has_edge(i, j % 6)]
            if (j := turns[round % len(turns)]) in present:
                columns[[i, j], i] = 0.5
        x, w = columns @ x, columns @ w
    assert np.ptp(w) > 0.5
    assert_close(peers(after(sim, 12)), x / w)


@pytest.mark.parametrize(
    ("attack", "mix", "forged"),
    [
        ("sign_flip", "median", lambda honest, own: -own),
        ("alie", "trimmed_mean", lambda honest, own: honest.mean(0) - 1.5 * honest.std(0, ddof=1)),
        ("ipm", None, lambda honest, own: -2 * honest.mean(axis=0)),
    ],
)
def test_an_attacker_forges_a_model_for_each_neighbour_and_is_not_scored(attack, mix, forged):
    sim = simulation("dsgd", UNEVEN, mix=mix, attack=afl.Attack(attack, [2]))
    deltas, expected = np.array([delta(np.zeros(3), peer) for peer in range(6)]), []
    for peer in (0, 1, 3, 4, 5):
        seen, sent = [peer, *UNEVEN[peer]], deltas.copy()
        sent[2] = forged(deltas[[other for other in seen if other != 2]], deltas[2])
        # Of three or four models, both reductions leave out the largest and the smallest.
        robust = np.sort(sent[seen], axis=0)[1:-1].mean(axis=0)
        expected.append(robust if mix else metropolis(UNEVEN)[peer] @ sent)
    state, (row,) = sim.run(sim.init(), 1)
    assert_close(np.delete(peers(state), 2, 0), np.array(expected))
    assert_close(
        (state.params, row["consensus"]), (np.mean(expected, 0), np.var(expected, 0).sum())
    )


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["krum", "multi_krum", "geometric_median", "centered_clipping"])
def test_each_reduction_withstands_a_wild_peer(mix):
    sim = simulation("dsgd", "complete", mix=mix, attack=afl.Attack("sign_flip", [2], 1e6))
    assert np.abs(after(sim, 3).params).max() < np.abs(PROBLEM.c).max()


@pytest.mark.parametrize(
    ("name", "time", "models"),
    [("dsgd", 1 + 2 * 12 + 2 * 3, 8), ("sgp", 1 + 12 + 3, 4), ("adpsgd", 1 + 12 + 3, 8)],
)
def test_sending_takes_time_at_both_ends_and_each_model_counts_once(name, time, models):
    size = 12 + 4 * (name == "sgp")
    upload = size / np.array([12, 1e-12, 12, 1e-12])  # each pair of a ring has one slow end
    clocks = {
        "rate_sigma": 0,
        "latency": latency.constant(),
        "upload": upload,
        "download": size / 3,
    }
    sim = simulation(name, "ring", problem=Quadratics.random(4), clocks=clocks)
    (row,) = sim.run(sim.init(), 1)[1]
    assert (row["time"], row["bytes_peers"]) == (pytest.approx(time), models * size)
    assert afl.plots.learning_curves([row], "bytes").axes[0].lines[0].get_xdata() == models * size


@pytest.mark.slow
def test_statistics_are_mixed_with_the_models(tmp_path):
    settings = {"model__module": Normed, "client__batch_size": None, "schedule__mode": "sync"}
    sim = afl.build(small_config(tmp_path, **settings, topology__graph="ring"))
    x, state = sim.data.preprocess(sim.data.train)["x"], after(sim, 1)
    means = np.array([x[sim.data.clients == peer].mean(axis=0) for peer in range(6)])
    found = jax.tree.leaves(state.nodes["clients"].get(1)["model"]["stats"])[0]
    assert_close((found, jax.tree.leaves(state.stats)[0]), (means[:3].mean(0), means.mean(0)))


@pytest.mark.parametrize(
    ("name", "count", "degrees"),
    [("torus", 12, {4}), ("exponential", 16, {7}), ("regular", 9, {4}), ("complete", 5, {4})],
)
def test_the_named_graphs(name, count, degrees):
    topology = afl.Topology(graph=name, degree=4)
    found = graphs.neighbours(topology, list(map(str, range(count))), 0, is_directed=False)
    assert set(map(len, found)) == degrees
    assert all(i in found[j] for i, theirs in enumerate(found) for j in theirs)


@pytest.mark.parametrize("count", [6, 3000])
def test_the_spectral_gap_of_a_ring(count):
    ring = [[(i + 1) % count, (i - 1) % count] for i in range(count)]
    assert graphs.spectral_gap(ring) == pytest.approx(2 / 3 * (1 - np.cos(2 * np.pi / count)), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dsgd", "adpsgd"])
@pytest.mark.long_cases("dsgd")
def test_vmap_and_grad_reach_the_peers_rate(name):
    sim = simulation(name, UNEVEN)

    def loss(rate):
        algorithm = getattr(algorithms, name)(CLIENT.replace(learning_rate=rate))
        return sim.scan(sim.plan(4), algorithm=algorithm)[1]["node_loss_mean"][-1]

    runs = (simulation(name, UNEVEN, CLIENT.replace(learning_rate=rate)) for rate in (0.045, 0.055))
    low, high = (each.evaluate(after(each, 4))["node_loss_mean"] for each in runs)
    found, slopes = jax.vmap(jax.value_and_grad(loss))(jnp.array([0.045, 0.05, 0.055]))
    assert_close(found[::2], np.array([low, high]))
    assert slopes[1] == pytest.approx((high - low) / 0.01, rel=0.02)


def test_a_row_within_a_round_of_adpsgd_counts_all_that_its_peers_have_had():
    sim = simulation("adpsgd", "ring", count_bytes=True, eval_every=9)
    last = [event for event in itertools.islice(sim.schedule, 30) if event.link == "clients"][9]
    (row,) = sim.run(sim.init(), time=last.time)[1]
    assert [row[k] for k in ("round", "time", "arrivals", "bytes_peers")] == [1, last.time, 10, 240]


def test_a_state_does_not_go_on_with_other_neighbours():
    state = after(simulation("dsgd", "ring"), 1)
    with pytest.raises(afl.InputError, match="another topology"):
        simulation("dsgd", nx.cycle_graph([0, 2, 4, 1, 3, 5])).step(state)
