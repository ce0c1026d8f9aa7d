"""Whatever the feature, step, run, scan, a branch and a resume give the same run."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    assert_close,
    assert_same_bits,
    small_config,
    state_contents,
    steps,
    through_checkpoint,
)
from rules import buffer_size

import afl_sim as afl
from afl_sim.aggregators import transforms


def normed(shape, outputs, rngs):
    layers = nnx.Linear(4, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(6, outputs, rngs=rngs))


def dropping(shape, outputs, rngs):
    layers = nnx.Linear(4, 6, rngs=rngs), nnx.tanh, nnx.Dropout(0.2, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(6, outputs, rngs=rngs))


def in_turn(server):
    """A policy that asks nothing, and chooses the steps."""
    for turn in itertools.count():
        for client in (turn % 6, (turn + 1) % 6):
            server.start(client, steps=1 + turn % 4)
        for _ in range(2):
            server.take((yield server.wait()))
        server.commit()


def telling(server):
    for turn in itertools.count():
        server.start(turn % 6, factor=1 + turn % 3)
        server.start((turn + 1) % 6, factor=0.5, learning_rate=0.1 / (1 + turn))
        for _ in range(2):
            server.take((yield server.wait()))
        server.commit()


def spoiled(delta, arrival):
    return optax.tree.scale(jnp.where(arrival.client == 2, jnp.nan, 1), delta)


FEATURES = {
    "columns": {
        "eval_every": 4,
        "eval_totals": True,
        "count_bytes": True,
        "eval_per_class": True,
        "eval_per_client": True,
        "data__validation_fraction": 0.2,
        "eval_batch_size": 7,
    },
    "dropout": {"schedule__dropout": 0.3, "schedule__max_staleness": 1, "eval_totals": True},
    "deadline": {"schedule__mode": "sync", "schedule__deadline": 1.0, "algorithm__name": "median"},
    "epochs": {"client__epochs": 1, "algorithm__name": "fednova", "client__momentum": 0.5},
    "memory": {"algorithm__name": "scaffold", "schedule__reply": "after"},
    "personal": {"algorithm__name": "ditto", "eval_per_client": True, "test_shared_model": True},
    "statistics": {"model__module": normed, "algorithm__name": "fedavg", "model__trainable": "3"},
    "own layers": {"model__module": normed, "algorithm__name": "fedbn", "client__batch_size": 16},
    "feedback": {"algorithm__transform": transforms.top_k(0.3), "algorithm__error_feedback": True},
    "hidden model": {
        "algorithm__name": "qafel",
        "algorithm__server_bits": None,
        "algorithm__client_bits": None,
    },
    "regularised": {"algorithm__name": "feddyn"},
    "alone": {"algorithm__name": "local"},
    "skipping": {
        "algorithm__transform": spoiled,
        "skip_nonfinite": True,
        "algorithm__name": "area",
    },
    "privacy": {
        "privacy__clip": 0.1,
        "privacy__seed": 1,  # a secret key gives other noise for other rounding
        "privacy__noise_multiplier": 0.5,
        "data__standardize": False,
        "algorithm__name": "fedbuff",
    },
    "policy": {"schedule__policy": in_turn, "algorithm__name": "fedavg"},
    "composed": {
        "algorithm__name": "feddyn",
        "client__init_state": lambda params: params,
        "client__begin": lambda params, own, local: optax.incremental_update(own, params, 0.5),
        "client__finish": lambda params, own, local: (local.delta, params),
        "algorithm__transform": transforms.top_k(0.3),
        "algorithm__error_feedback": True,
    },
}
for rule in "mifa fedavgm fedyogi fedasync ca2fl fadas trimmed_mean krum".split():  # noqa: SIM905
    FEATURES[rule] = {"algorithm__name": rule, "schedule__buffer_size": min(5, buffer_size(rule))}
for rule in "dc_asgd rescaled rennala malenia ringleader diloco async_diloco".split():  # noqa: SIM905
    FEATURES[rule] = {"algorithm__name": rule, "eval_train": True}
for attack, rule in {"alie": "centered_clipping", "ipm": "latest_median", "mimic": "zeno"}.items():
    FEATURES[attack] = {"attack__name": attack, "algorithm__name": rule, "attack__speed": 3}
FEATURES["label_flip"] = {
    "attack__name": "label_flip",
    "algorithm__name": "basgd",
    "eval_per_client": True,
}
FEATURES["waiting attackers"] = {
    "attack__name": "alie",
    "schedule__mode": "sync",
    "algorithm__name": "scaffold",
}
FEATURES["premix"] = {
    "attack__name": "sign_flip",
    "algorithm__name": "geometric_median",
    "algorithm__premix": "bucketing",
}
FEATURES["delays"] = {
    "algorithm__name": "delay_adaptive",
    "schedule__delays": 4,
    "client__batch_size": None,
}
for rule in "moon fedlc fedntd fedproto per_fedavg pfedme qfedavg ifca port".split():  # noqa: SIM905
    FEATURES[rule] = {"algorithm__name": rule, "model__module": normed, "count_bytes": True}
for rule in ("moon", "pfedme", "fedproto"):  # which magnify BatchNorm's rounding on tiny batches
    FEATURES[rule]["model__module"] = dropping
FEATURES["ifca"]["client__batch_size"] = 16  # likewise
FEATURES["port"] |= {"algorithm__staleness_bound": 1, "schedule__buffer_size": 2}
FEATURES["fedproto"] |= {"client__epochs": 1, "schedule__mode": "sync"}
FEATURES["heterofl"] = {"algorithm__name": "heterofl", "model__name": "mlp", "count_bytes": True}
FEATURES["rolling"] = FEATURES["heterofl"] | {"algorithm__rolling": True, "schedule__upload": 1e5}
FEATURES["settings"] = {
    "schedule__policy": telling,
    "client__rule": lambda g, z, local: optax.tree.scale(local.settings["factor"], g),
}
FEATURES["edges"] = {
    "topology__edges": [0, 0, 1, 1, 1, 0],
    "topology__cloud_mode": "async",
    "topology__cloud_algorithm": "mifa",
    "topology__edge_latency": 0.2,
    "model__module": normed,
    "algorithm__name": "scaffold",
    "algorithm__transform": spoiled,
    "skip_nonfinite": True,
}
FEATURES["unequal edges"] = FEATURES["deadline"] | {"topology__edges": 4, "count_bytes": True}
FEATURES["unequal edges"] |= {"schedule__buffer_size": "all"}
FEATURES["edges' policy"] = FEATURES["port"] | {"topology__edges": 2, "topology__edge_keeps": 0.5}
FEATURES["dsgd"] = {"topology__graph": "ring", "topology__mix": "median", "attack__name": "ipm"}
FEATURES["dsgd"] |= {"algorithm__name": "dsgd", "count_bytes": True}
FEATURES["adpsgd"] = FEATURES["composed"] | {"algorithm__name": "adpsgd", "schedule__dropout": 0.2}
FEATURES["adpsgd"] |= {
    "topology__graph": "torus",
    "model__module": normed,
    "client__keeps_stats": True,
    "client__batch_size": 16,
}
FEATURES["each example"] = FEATURES["privacy"] | {"privacy__unit": "example", "client__epochs": 1}
FEATURES["each example"] |= {
    "topology__graph": "ring",
    "algorithm__name": "adpsgd",
    "eval_every": 3,
}


QUICK = ("memory",)
# CI has a case that is like each of these.
LONG = "per_fedavg", "ifca", "rolling", "port", "qfedavg", "pfedme", "fedlc", "fedntd", "adpsgd"
LONG += "unequal edges", "edges' policy", "async_diloco", "mimic", "ipm", "premix", "own layers"
LONG += "fedavgm", "fedyogi", "fedasync", "ca2fl", "rennala", "ringleader", "trimmed_mean"
LONG += "moon", "regularised", "feedback", "rescaled"


@pytest.mark.parametrize(
    "feature", [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in FEATURES]
)
@pytest.mark.long_cases(*LONG)
def test_step_run_scan_branch_and_resume_agree(feature, tmp_path):
    config = small_config(tmp_path, **FEATURES[feature])
    config.execution.compiled, config.execution.parallel_clients = False, 3
    host = afl.build(config)
    start, (end, rows) = host.init(), host.run(host.init(), 6)
    cut = steps(host, start, min(7, end.arrivals - 2))
    resumed = through_checkpoint(host, cut, tmp_path / "host")
    for again in (
        steps(host, cut, end.arrivals - cut.arrivals),
        host.run(resumed, 6 - cut.version)[0],
    ):
        assert_same_bits(state_contents(again), state_contents(end))

    scanned, metrics = host.scan(host.plan(6))
    assert_close(state_contents(scanned), state_contents(end), 1e-4)
    assert_close(metrics, {name: np.array([row[name] for row in rows]) for name in rows[0]}, 1e-4)
    assert_close(host.run(scanned, 1)[1], host.run(end, 1)[1], 1e-4)
    later, metrics = host.scan(host.plan(6 - cut.version, after=cut), cut)
    assert_close(state_contents(later), state_contents(end), 1e-4)
    assert_close(
        {name: own[-1] for name, own in metrics.items()},
        jax.tree.map(np.array, rows[-1], is_leaf=lambda own: isinstance(own, list)),
        1e-4,
    )

    if not host.schedule.traits.may_set_steps:
        config.execution.compiled = True
        sim = afl.build(config)
        whole, own_rows = sim.run(start, 6)
        assert_close((state_contents(whole), own_rows), (state_contents(end), rows), 1e-4)
        cut, _ = sim.run(start, time=sim.schedule.event(min(16, end.arrivals - 2)).time)
        resumed = through_checkpoint(sim, cut, tmp_path / "checkpoints")
        for state in (cut, cut, resumed):
            again, later_rows = sim.run(state, 6 - cut.version)
            assert_same_bits(
                (state_contents(again), later_rows[-1]), (state_contents(whole), own_rows[-1])
            )
