"""Columns beyond the test set's: one's own, validation, each client's, and totals."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same_run, blobs, generated, rows, small_config, steps

import afl_sim as afl

VALUES = np.float32([1, 3, 10, 20, 60, 7])
OWNERS = np.array([0, 0, 2, 2, 2, -1])


def scoring(client=None, **options):
    """An example's loss is its value plus the model, which the test examples do not move."""
    task = afl.Task(lambda key: 0.0, lambda w, batch, key: w + batch["v"])
    held = {"v": VALUES}
    data = afl.Data(
        {"v": VALUES[:3]},
        held,
        [0, 1, 2],
        test_clients=OWNERS,
        validation=held,
        validation_clients=OWNERS,
    )
    algorithm = afl.algorithms.fedavg((client or afl.Client()).replace(learning_rate=0))
    schedule = generated(
        "async", 3, 1, mean_latencies=[9, 9, 1], latency=afl.timing.latency.constant()
    )
    return afl.Simulation(task, data, schedule, algorithm, eval_per_client=True, **options)


@pytest.mark.parametrize("batch_size", [1, 4, 500])
def test_each_clients_metrics_and_their_spread(batch_size):
    sim = scoring(eval_batch_size=batch_size)
    np.testing.assert_equal(
        sim.evaluate_clients(sim.init()), {"loss": [2, np.nan, 30], "examples": [2, 0, 3]}
    )
    assert sim.evaluate(sim.init()) == pytest.approx(
        {
            "test_loss": 101 / 6,
            "validation_loss": 101 / 6,
            "client_loss_mean": 16,
            "client_loss_weighted": 94 / 5,
            "client_loss_std": 14,
            "client_loss_min": 2,
        }
    )


@pytest.mark.parametrize("batch_size", [1, 4])
def test_personal_models_score_their_clients_and_the_validation_examples(batch_size):
    client = afl.Client(
        init_state=lambda params: 100.0,
        finish=lambda params, state, local: (0 * params, state + 1000),
        personal=lambda params, state: params + state,
    )
    sim = scoring(client, eval_batch_size=batch_size)
    state = steps(sim, sim.init(), 2)  # both of the last client
    np.testing.assert_equal(sim.evaluate_clients(state)["loss"], [102, np.nan, 2130])
    row = sim.evaluate(state)
    assert row["test_loss"] == row["validation_loss"] == pytest.approx(1 / 6 + 1100)
    assert row["client_loss_mean"] == 1116


def test_test_examples_are_dealt_as_the_training_examples_of_their_class_are():
    y, tested = np.arange(3000) % 5, np.arange(900) % 6
    clients = afl.data.dirichlet(y, 12, 0.2)
    dealt = afl.Data({"y": y}, {"y": tested}, clients).test_clients
    for label in range(6):  # the last has no training example, so it goes by the clients' sizes
        held = np.bincount(clients[(y == label) | (label == 5)], minlength=12)
        found = np.bincount(dealt[tested == label], minlength=12)
        assert abs(found - 150 * held / held.sum()).max() < 1 + 1e-9


def test_files_name_the_clients_of_their_test_examples(tmp_path):
    lines = ["1,0,b,train", "2,1,a,train", "3,0,b,test", "4,1,new,test", "5,1,a,test"]
    (tmp_path / "t.csv").write_text("\n".join(["x,label,client,split", *lines]))
    arrays = blobs() | {"client": np.arange(120) % 3 + 7, "client_test": np.full(30, 9.0)}
    np.savez(tmp_path / "t.npz", **arrays)
    for name, expected in (("t.csv", [1, -1, 0]), ("t.npz", [2] * 30)):
        sim = afl.build(small_config(tmp_path, data__path=str(tmp_path / name)))
        assert sim.data.test_clients.tolist() == expected


def test_validation_takes_its_share_of_each_client_but_never_all():
    clients = np.random.default_rng(0).permutation(np.repeat(np.arange(4), [1, 2, 10, 101]))
    held = afl.data.hold_out(clients, 0.8)
    assert np.bincount(clients[held]).tolist() == [0, 1, 8, 81]
    assert (held != afl.data.hold_out(clients, 0.8, seed=1)).any()


def test_validation_examples_are_not_trained_on_and_choose_the_best_round(tmp_path):
    arrays = blobs()
    arrays["y_test"] = (arrays["y_test"] + 1) % 3  # so the test loss only rises
    np.savez(tmp_path / "blobs.npz", **arrays)
    config = small_config(tmp_path, data__validation_fraction=0.25, model__outputs=3)
    config.model.loss = optax.softmax_cross_entropy_with_integer_labels
    data = afl.build(config).data
    parts = [*data.train["x"][:, 0], *data.validation["x"][:, 0]]
    assert sorted(parts) == sorted(arrays["x_train"][:, 0]) and 25 < len(data.validation["x"]) < 35
    run = afl.run_experiment(config, tmp_path / "run")
    best = run.metrics["round"][run.metrics[["validation_loss", "test_loss"]].idxmin()].tolist()
    assert run.summary["best_round"] == best[0] != best[1]


def test_a_report_sees_each_evaluated_state_and_survives_a_resume(tmp_path):
    def report(state):
        return {
            "norm": optax.tree.norm(state.params),
            "seen": state.arrivals,
            "late": 1 // state.version,
        }

    config = small_config(tmp_path, report=report, eval_every=3, execution__parallel_clients=3)
    afl.run_experiment(config, tmp_path / "whole")
    sim, found = afl.build(config), rows(tmp_path / "whole")
    assert [row["seen"] for row in found] == [15, 30, 40]
    assert found[0]["norm"] == float(optax.tree.norm(steps(sim, sim.init(), 15).params))
    for config.stop.rounds in (4, 8):
        afl.run_experiment(config, tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"w": jnp.zeros(3)}, r"one number for 'w', not an array of the shape \(3,\)"),
        ({"w": "high"}, "one number for 'w'"),
        ({"test_loss": 1}, "'test_loss', which is taken"),
        ({"time": 1}, "'time', which is taken"),
        (0.5, "a dict of numbers"),
    ],
)
def test_a_faulty_report_is_refused_before_any_training(result, message, tmp_path):
    with pytest.raises(afl.InputError, match=message):
        afl.build(small_config(tmp_path, report=lambda state: result))


def test_totals_cover_the_rounds_between_rows(tmp_path):
    config = small_config(tmp_path, eval_totals=True, eval_every=4, schedule__max_staleness=1)
    for config.schedule.dropout in (0.0, 0.4):
        folder = tmp_path / str(config.schedule.dropout)
        for config.stop.rounds in (3, 8):
            row = afl.run_experiment(config, folder).summary
        statistics = afl.build(config).schedule.statistics(8)
        assert row["all_staleness_mean"] == statistics.staleness.mean()
        assert row["all_staleness_max"] == 1
        assert row["jobs_discarded"] + row["jobs_lost"] == statistics.discarded
        assert row["jobs_discarded"] and bool(row["jobs_lost"]) == bool(config.schedule.dropout)


def test_lost_jobs_are_the_dropouts_share_of_all():
    clocks = afl.timing.Clocks(20, dropout=0.25)
    events = list(itertools.islice(afl.timing.asynchronous(clocks, 2, max_staleness=8), 4000))
    lost, untaken = (sum(getattr(e, name) for e in events) for name in ("lost", "discarded"))
    assert untaken > lost and lost / (4000 + untaken) == pytest.approx(0.25, abs=0.02)
