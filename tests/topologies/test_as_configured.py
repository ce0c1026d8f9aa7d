"""Topologies from configs and files: refusals, plans, pictures, resumes, seeds and sweeps."""

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from helpers import (
    Normed,
    assert_close,
    assert_same_run,
    refused,
    small_config,
    small_flags,
    succeeds,
)

import afl_sim as afl
from afl_sim import sweep

RING, EDGES = {"topology__graph": "ring"}, {"topology__edges": 2}
SYNC = {"schedule__mode": "sync"}
REFUSED = {
    "not connected: client '0' cannot reach '3'": {
        "topology__graph": nx.Graph([(0, 1), (1, 2), (3, 4), (4, 5)])
    },
    "cannot reach '5'": {"topology__graph": nx.path_graph(5)},
    "cannot hear from '1'": {
        "topology__graph": nx.path_graph(6, nx.DiGraph),
        "algorithm__name": "sgp",
    },
    "one way only": {"topology__graph": nx.cycle_graph(6, nx.DiGraph)},
    "has the node 6": {"topology__graph": nx.cycle_graph(7)},
    "Did you mean 'ring'": {"topology__graph": "rings"},
    "prime": {"topology__graph": "torus", "num_clients": 7},
    "degree must be below": {"topology__graph": "regular", "topology__degree": 6},
    "leaves edge 1 without clients": {"topology__edges": [0, 0, 0, 2, 2, 2]},
    "an edge would have none": {"topology__edges": 7},
    "for each of the 6 clients": {"topology__edges": [0, 1]},
    "B is 4, but edge 0 has 3": EDGES | SYNC | {"schedule__buffer_size": 4},
    "B is 2, but edge 1 has 1": EDGES
    | SYNC
    | {"schedule__buffer_size": 2, "schedule__weights": [1, 1, 0, 0, 0, 1]},
    "edge_latency must have a number for each": EDGES | {"topology__edge_latency": [1, 2, 3]},
    "edge_rounds has no effect without topology.edges": {"topology__edge_rounds": 2},
    "cannot be scaffold": EDGES | {"topology__cloud_algorithm": "scaffold"},
    "B is 2 by topology.cloud_mode": EDGES | {"topology__cloud_algorithm": "fedasync"},
    "edges cannot go with topology.graph": EDGES | RING,
    "need a topology.graph": {"algorithm__name": "dsgd"},
    "needs a server, and": RING | {"algorithm__name": "fedavg"},
    "algorithm.aggregator needs a server": RING
    | {"algorithm__aggregator": afl.aggregators.median()},
    "schedule.concurrency is a server's": RING | {"schedule__concurrency": 2},
    "schedule.policy is a server's": RING | {"schedule__policy": "oort"},
    "must be sync for dsgd": RING | {"algorithm__name": "dsgd", "schedule__mode": "async"},
    "one model at a time": RING | {"topology__mix": "median"},
    "This attack needs several": RING | {"attack__name": "alie"},
    "needs 4 neighbours": RING | SYNC | {"topology__mix": "krum"},
    "topology.mix changes params": RING | {"topology__mix": lambda own, others, weights: others},
    "skip_nonfinite cannot": RING | {"skip_nonfinite": True},
    "as area does": EDGES | {"algorithm__name": "area", "topology__cloud_mode": "async"},
    "has its own rule": {"algorithm__name": "halos", "topology__cloud_algorithm": "fedavg"},
    "mix must be a function of": RING | {"topology__mix": lambda own, others: own},
    "needs clocks": EDGES | {"schedule__delays": 1},
    "local sends nothing": EDGES | {"algorithm__name": "local"},
}
for shape in (RING, EDGES):
    private = {"privacy__clip": 1.0, "privacy__noise_multiplier": 1.0, "data__standardize": False}
    REFUSED[f"privacy.*{min(shape).replace('__', '.')}"] = shape | private


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_right_gets_one_line(cause, tmp_path):
    with pytest.raises(afl.InputError, match=cause) as caught:
        afl.build(small_config(tmp_path, **REFUSED[cause]))
    assert "\n" not in str(caught.value)


def arrivals(tmp_path, **settings):
    schedule = afl.build(small_config(tmp_path, **settings)).schedule
    return [(e.link, e.client, e.receiver, e.time) for e in map(schedule.event, range(60))]


def test_files_as_people_save_them_give_the_same_topology(tmp_path):
    rows = "5;south\n0;North\n\n1; north \n3;South\n2.0;NORTH\n4;south\n"
    (edges := tmp_path / "edges.csv").write_text(f"\ufeffOur sites\nClient;Edge\n{rows}")
    assert arrivals(tmp_path, topology__edges=edges) == arrivals(tmp_path, **EDGES)
    nx.to_pandas_edgelist(nx.cycle_graph(6)).to_csv(pairs := tmp_path / "pairs.tsv", sep="\t")
    assert arrivals(tmp_path, topology__graph=str(pairs)) == arrivals(tmp_path, **RING)


@pytest.mark.parametrize(
    ("setting", "text", "cause"),
    [
        ("graph", "source,target\n0,1\n1,9\n", "row 3.*is not one of the 6 clients"),
        ("edges", "client,edge\n0,a\nbob,b\n", "row 3.*is not one of the 6 clients"),
        ("edges", "client,edge\n0,a\n1,b\n", "no row for client '2'"),
        ("edges", "client,edge\n0,a\n0,b\n", "row 3.*already has a row"),
        ("edges", "client,edge\n0,a\n1,a.\n2,b\n3,b\n4,b\n5,b\n", "row 3.*differs from 'a'"),
        ("graph", "a,b\n0,1\n", "no column 'source'"),
    ],
)
def test_a_faulty_file_names_its_row(setting, text, cause, tmp_path):
    (path := tmp_path / "file.csv").write_text(text)
    with pytest.raises(afl.InputError, match=cause):
        afl.build(small_config(tmp_path, **{f"topology__{setting}": path}))


def test_a_dry_run_tells_the_shape_the_memory_and_the_gap(tmp_path):
    ring = succeeds(*small_flags(tmp_path), "--config.topology.graph=ring", "--dry_run")
    assert "ring of 6 peers with 2 neighbours each" in ring
    assert all(words in ring for words in ("adpsgd", "gap is 0.3333", "memory     about"))
    tree = succeeds(*small_flags(tmp_path), "--config.topology.edges=4", "--dry_run")
    assert "4 edges and a sync cloud with fedavg; each of the 4 has 1 to 2 clients" in tree
    flags = "--config.topology.edges=2", "--dry_run", f"--export={tmp_path / 'jobs.csv'}"
    assert "must be a star's" in refused(*small_flags(tmp_path), *flags)


@pytest.mark.parametrize(
    ("settings", "count"),
    [(EDGES | {"topology__edge_latency": 0.5}, 8), (RING | SYNC, 24), (RING, 24)],
)
def test_the_timeline_has_each_message_and_the_diagram_each_node(settings, count, tmp_path):
    sim = afl.build(small_config(tmp_path, **settings))
    lines = afl.plots.timeline(sim.schedule, 2).axes[0].lines
    (times,) = (line.get_xdata().reshape(-1, 3) for line in lines if line.get_label() == "message")
    assert len(times) == count
    assert count > 8 or np.allclose(times[:, 1] - times[:, 0], 0.5)
    names = {text.get_text() for text in afl.plots.topology(sim).axes[0].texts}
    assert names == {*"012345", *["cloud", "edge 0", "edge 1"] * (count == 8)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "other"),
    [
        ({"algorithm__name": "fedat", "topology__edges": 3}, {"topology__edges": 2}),
        (RING | SYNC, {"topology__graph": "torus"}),
        ({"topology__graph": nx.cycle_graph(6)}, {"topology__graph": nx.wheel_graph(6)}),
    ],
)
def test_a_run_resumes_to_the_bit_but_not_on_another_topology(settings, other, tmp_path):
    config = small_config(tmp_path, **settings | {"plots": True})
    whole = afl.run_experiment(config, tmp_path / "whole")
    assert {"topology.png", "timeline.png"} <= {file.name for file in whole.path.glob("plots/*")}
    config.plots, config.stop.time = False, whole.metrics["time"][3] + 0.2
    afl.run_experiment(config, tmp_path / "cut")
    with pytest.raises(afl.InputError, match=r"another experiment.*topology"):
        afl.run_experiment(small_config(tmp_path, **settings | other), tmp_path / "cut")
    afl.run_experiment(small_config(tmp_path, **settings), tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        EDGES | {"topology__cloud_mode": "async"},
        {"topology__graph": "regular", "schedule__dropout": 0.2},
    ],
)
def test_seeds_are_stacked_for_one_vmap(settings, tmp_path):
    sims = [afl.build(small_config(tmp_path, **settings, seed=seed)) for seed in range(3)]
    states, metrics = jax.vmap(sims[0].scan)(afl.stack_plans([sim.plan(4) for sim in sims]))
    for seed, sim in enumerate(sims):
        rows = pd.DataFrame(sim.run(sim.init(), 4)[1])
        assert_close(
            {k: x[seed] for k, x in metrics.items()}, {k: rows[k].to_numpy() for k in rows}, 1e-4
        )
    with pytest.raises(afl.InputError, match="no stack of plans"):
        states.node_params(0)


@pytest.mark.slow
def test_a_sweep_compares_topologies_at_one_time_and_draws_their_bytes(tmp_path):
    flags = [flag for flag in small_flags(tmp_path) if "stop.rounds" not in flag]
    flags += "--vary=topology.edges=None,2", "--vary=None:topology.graph=None,ring"
    flags += (
        "--config.count_bytes",
        "--config.topology.edge_latency=1",
        f"--workdir={tmp_path / 's'}",
    )
    assert "set stop.time" in refused(*flags, module=sweep)
    succeeds(*flags, "--config.stop.time=12", module=sweep)
    table = pd.read_csv(tmp_path / "s/comparison.csv")
    assert [text.split(",")[0] for text in table.schedule] == [
        "async",
        "ring",
        "2 edges and a sync cloud",
    ]
    assert table.finished.tolist() == [1, 1, 1]
    assert (tmp_path / "s/bytes.png").read_bytes() != (tmp_path / "s/comparison.png").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fedat", "halos", "dsgd", "adpsgd", "sgp"])
@pytest.mark.long_cases("fedat", "halos", "sgp", "dsgd")
def test_in_64_bit_mode_a_model_of_32_bits_stays_so(name, tmp_path):
    shape = {"topology__edge_rounds": 1} if name in ("fedat", "halos") else RING
    jax.clear_caches()
    with jax.enable_x64(True):
        sim = afl.build(small_config(tmp_path, algorithm__name=name, model__module=Normed, **shape))
        state = sim.run(sim.init(), 2)[0]
        assert_close(sim.scan(sim.plan(2))[0].params, state.params, 1e-4)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.node_params(0))} == {"float32"}
