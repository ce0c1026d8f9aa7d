"""From raw tables to an answer: metrics, baselines, early stopping and prediction."""

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits, assert_same_run, small_config, succeeds
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

import afl_sim as afl
from afl_sim import sweep

pytestmark = pytest.mark.slow

SITES = ["east", "north", "west"]


def patients(count=360, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"patient_id": np.arange(count), "client": rng.choice(SITES, count)})
    table["age"], table["dose"] = rng.normal(60, 10, count).round(1), rng.random(count).round(3)
    table["ward"] = rng.choice(["heart", "lung"], count)
    risk = (table["age"] - 60) / 5 + 2 * (table["ward"] == "heart") - 1 + rng.normal(size=count)
    table.loc[::7, "dose"] = np.nan
    split = np.where(np.arange(count) % 3, "train", "test")
    return table.assign(label=(risk > 0).astype(int), split=split)


def config_for(tmp_path, table, **settings):
    table.to_csv(path := tmp_path / "t.csv", index=False)
    return small_config(tmp_path, **{"data__path": path, "data__missing": "mean"} | settings)


def train(tmp_path, table, **settings):
    """The run, which has to do without its data."""
    run = afl.run_experiment(config_for(tmp_path, table, **settings), tmp_path / "run")
    (tmp_path / "t.csv").unlink()
    return run


def tested(table):
    return table[table["split"] == "test"]


tested.__test__ = False


@pytest.mark.parametrize("kind", ["two", "words", "three", "one logit"])
@pytest.mark.parametrize("rule", ["fedavg", "local", "centralized"])
def test_metrics_of_predictions_equal_scikit_learns(kind, rule, tmp_path):
    table, settings = patients(), {"algorithm__name": rule, "eval_batch_size": 50}
    if kind == "words":
        table["label"] = np.array(["well", "ill"])[table["label"]]
    if kind == "three":
        table["label"] += table["age"] > 70
    names = "auc,f1,balanced_accuracy,perplexity"
    if kind == "one logit":
        settings["model__loss"], names = "binary_cross_entropy", "auc,f1,balanced_accuracy"
    run = train(
        tmp_path,
        table,
        model__metrics=names,
        **settings,
    )
    rows = tested(table)
    found = run.predict(rows.drop(columns="label"))

    def expected(chosen):
        y, answer = rows["label"][chosen], found["prediction"][chosen]
        shares = found.filter(like="probability").loc[chosen].to_numpy()
        return {
            "accuracy": metrics.accuracy_score(y, answer),
            "auc": metrics.roc_auc_score(
                y, shares if kind == "three" else shares[:, 1], multi_class="ovr"
            ),
            "f1": metrics.f1_score(
                y, answer, average="macro" if kind in ("three", "words") else "binary"
            ),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, answer),
            "loss": metrics.log_loss(y, shares),
        }

    whole = expected(rows.index)
    assert {k: run.summary[f"test_{k}"] for k in whole} == pytest.approx(whole, rel=1e-5)
    assert whole["auc"] > 0.7
    if kind != "one logit":
        assert run.summary["test_perplexity"] == pytest.approx(np.exp(whole["loss"]), rel=1e-5)
    by_client = run.by_client()
    assert by_client["examples"].to_dict() == rows["client"].value_counts().to_dict()
    for site in SITES:
        scores = expected(rows["client"] == site)
        assert by_client.loc[site, list(scores)].to_dict() == pytest.approx(scores, rel=1e-5)


def test_metrics_of_several_labels(tmp_path):
    table = patients().assign(old=lambda rows: (rows["age"] > 65).astype(int))
    run = train(tmp_path, table, data__label_column="label,old", model__metrics=["auc", "f1"])
    found, y = run.predict(tested(table)), tested(table)[["label", "old"]]
    assert list(found) == [f"{a}_{b}" for a in ("prediction", "probability") for b in y]
    assert run.summary["test_auc"] == pytest.approx(metrics.roc_auc_score(y, found.iloc[:, 2:]))
    assert run.summary["test_f1"] == pytest.approx(
        metrics.f1_score(y, found.iloc[:, :2], average="macro")
    )


def test_a_site_with_one_class_has_no_auc(tmp_path):
    table = patients()
    table.loc[table["client"] == "west", "label"] = 1
    run = train(tmp_path, table, model__metrics="auc", eval_per_client=True)
    aucs = run.by_client()["auc"]
    assert aucs.isna().tolist() == [False, False, True]
    assert run.summary["client_auc_mean"] == pytest.approx(aucs.mean())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("patients"), patients(), algorithm__name="fedavg")


def test_new_rows_may_be_as_raw_as_any(trained, tmp_path):
    known = patients().query("split == 'train'")
    moved = afl.load_run(shutil.copytree(trained.path, tmp_path / "moved"))
    (new := tmp_path / "new.csv").write_text("WARD;Dose;age;note\nHeart;;71,5;a\nskin;0,5;NA;b\n")
    heart = (known["ward"] == "heart").mean()
    x = np.float32(
        [[71.5, known["dose"].mean(), 1, 0], [known["age"].mean(), 0.5, heart, 1 - heart]]
    )
    expected = jax.nn.softmax(moved.predictor()(x))
    assert_close(moved.predict(new)[["probability_0", "probability_1"]].to_numpy(), expected)
    with pytest.raises(afl.InputError, match="no column 'age'"):
        moved.predict(pd.DataFrame({"ward": ["lung"], "dose": [1]}))


def test_predictions_keep_a_frames_index_and_its_empty_rows(trained):
    rows = pd.DataFrame(
        {"age": [90, None, 30], "dose": None, "ward": ["heart", None, "lung"]}, list("cab")
    )
    found = trained.predict(rows)
    assert list(found.index) == list("cab") and found["prediction"][["c", "b"]].tolist() == [1, 0]


def test_a_predictor_takes_columns_by_name_and_no_gaps(trained):
    predictor = trained.predictor()
    rows = pd.DataFrame([[70, 0.1, 1, 0], [40, 0.9, 0, 1]], columns=trained.feature_names)
    assert_same_bits(
        predictor(rows.iloc[:, ::-1].rename(columns=str.upper)), predictor(rows.to_numpy())
    )
    with pytest.raises(afl.InputError, match="lacks the feature 'age'"):
        predictor(rows.rename(columns={"age": "years"}))
    for gap in (np.nan, np.inf):
        with pytest.raises(afl.InputError, match="Example 0 has a missing"):
            predictor.classify(rows.assign(dose=gap))


@pytest.mark.parametrize(("loss", "mean", "spread"), [("mse", 3000, 800), ("mae", -0.002, 0.0001)])
def test_regression_learns_and_reports_in_the_labels_units(loss, mean, spread, tmp_path):
    table = patients().assign(label=lambda rows: mean + spread * (rows["age"] - 60) / 10)
    run = train(
        tmp_path,
        table,
        model__name="mlp",
        model__loss=loss,
        stop__rounds=20,
        client__learning_rate=0.01,
    )
    found, y = run.predict(tested(table)), tested(table)["label"]
    assert list(found) == ["prediction"] and metrics.r2_score(y, found["prediction"]) > 0.8
    score = metrics.mean_squared_error if loss == "mse" else metrics.mean_absolute_error
    assert run.summary["test_loss"] == pytest.approx(score(y, found["prediction"]), rel=1e-3)
    assert 0.2 < run.summary["train_loss"] / run.summary["test_loss"] < 5
    shifted = table.assign(label=table["label"] + spread * (table["split"] == "train"))
    later = afl.build(
        config_for(tmp_path, shifted, model__name="mlp", model__loss=loss, model__initial=run.path)
    )
    assert later.evaluate(later.init())["test_loss"] == pytest.approx(
        run.summary["test_loss"], rel=1e-4
    )


def test_a_model_with_a_bounded_output_learns_the_labels_as_they_are(tmp_path):
    def module(shape, outputs, rngs):
        return nnx.Sequential(nnx.Linear(shape[0], outputs, rngs=rngs), nnx.sigmoid)

    sim = afl.build(config_for(tmp_path, patients(), model__module=module, model__loss="mse"))
    predictor, x = sim.predictor(sim.init()), sim.data.test["x"]
    assert_same_bits(predictor(x), predictor.model(sim.data.preprocess({"x": x})["x"]))


@pytest.mark.parametrize("given", ["balanced", {1: 4}])
def test_class_weights_change_the_training_loss_only(given, tmp_path):
    table = patients().assign(label=lambda rows: (rows["age"] > 70).astype(int))
    sim = afl.build(config := config_for(tmp_path, table, model__class_weight=given))
    y, state = sim.data.train["y"], sim.init()
    weights = compute_class_weight(given, classes=np.arange(2), y=y)
    losses, _ = sim.task.loss(state.params, state.stats, sim.data.train, jax.random.key(0))
    assert_close(losses, np.log(2) * weights[y])
    assert sim.evaluate(state)["test_loss"] == pytest.approx(np.log(2))
    afl.run_experiment(config, tmp_path / "run")
    succeeds(f"--workdir={tmp_path}/run", "--config.stop.rounds=9")
    with pytest.raises(afl.InputError, match="names 'ill', but the classes are 0, 1"):
        afl.build(config_for(tmp_path, table, model__class_weight={"ill": 2}))


@pytest.mark.parametrize("metric", [None, "auc"])
def test_patience_ends_a_run_also_across_a_resume(metric, tmp_path):
    config = config_for(tmp_path, patients(), stop__patience=3, stop__rounds=500, eval_every=2)
    config.model.metrics = metric
    run = afl.run_experiment(config, tmp_path / "whole")
    scores = run.metrics.set_index("round")[f"validation_{metric or 'accuracy'}"]
    assert run.summary["reason"] == "stop.patience is reached"
    assert scores.idxmax() == run.summary["best_round"] == scores.index[-4]
    config.stop.rounds = run.summary["round"] - 2
    afl.run_experiment(config, tmp_path / "cut")
    config.stop.rounds = 500
    for _ in range(2):
        afl.run_experiment(config, tmp_path / "cut")
        assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_client_alone_learns_from_nobody_else(tmp_path):
    table, found = patients(), []
    for flips in (False, table["client"] == "west"):
        other = table.assign(label=table["label"] ^ flips)
        sim = afl.build(config_for(tmp_path, other, algorithm__name="local", count_bytes=True))
        state, rows = sim.run(sim.init(), 4)
        found.append([state.client_state(client)["weights"] for client in range(3)])
    assert_same_bits(found[0][:2], found[1][:2])
    assert_close(found[0][2], -found[1][2])
    assert abs(found[0][2]).max() > 0.01 and rows[-1]["bytes_up"] == 0


def test_alone_every_client_trains_and_is_known_by_its_name(tmp_path):
    table = patients().assign(client=np.arange(360) // 36 + 1)
    table["label"] = (table["age"] > 60) ^ (table["client"] == 1)
    run = train(tmp_path, table, algorithm__name="local", schedule__buffer_size=1, stop__rounds=4)
    assert run.summary["arrivals"] == 40 and run.by_client()["loss"].max() < np.log(2)
    old = pd.DataFrame({"age": [99], "dose": [0.5], "ward": ["lung"]})
    assert [run.predict(old, client=name)["prediction"][0] for name in (1, "2")] == [False, True]


def test_amounts_are_not_taken_for_classes(tmp_path):
    table = patients().assign(label=lambda rows: (1000 * rows["age"]).astype(int))
    with pytest.raises(afl.InputError, match=r"model\.loss=mse"):
        afl.build(config_for(tmp_path, table))


def test_centralized_is_one_client_with_all_steps_on_the_federations_clock(tmp_path):
    table = patients()
    configs = [
        config_for(tmp_path, table, algorithm__name=name) for name in ("centralized", "fedavg")
    ]
    pooled, federated = map(afl.build, configs)
    (state, rows), (_, others) = (sim.run(sim.init(), 3) for sim in (pooled, federated))
    assert [row["time"] for row in rows] == [row["time"] for row in others]
    alone = config_for(
        tmp_path, table.assign(client="all"), client__steps=15, schedule__buffer_size=1
    )
    alone.algorithm.name, alone.schedule.mode = "fedavg", "sync"
    alone = afl.build(alone)
    assert_same_bits(state.params, alone.run(alone.init(), 3)[0].params)


def test_one_sweep_tables_each_site_alone_federated_and_pooled(tmp_path):
    (tmp_path / "sites").mkdir()
    for site, rows in patients().drop(columns="split").groupby("client"):
        rows.drop(columns="client").to_csv(tmp_path / f"sites/{site}.csv", index=False)
    flags = (
        f"data.path={tmp_path}/sites data.missing=mean model.metrics=auc stop.rounds=4 plots=false"
    )
    shown = succeeds(
        *(f"--config.{flag}" for flag in flags.split()),
        "--vary=algorithm.name=local,fedavg,centralized",
        "--vary=seed=0,1",
        f"--workdir={tmp_path}/sweep",
        module=sweep,
    )
    assert "| client | local | fedavg | centralized |" in shown and "test auc" in shown
    table = pd.read_csv(tmp_path / "sweep/by_client.csv", index_col="client")
    runs = [afl.load_run(path) for path in (tmp_path / "sweep").glob("*local*")]
    assert_close(
        table["local"].to_numpy(), np.mean([run.by_client()["auc"] for run in runs], axis=0)
    )


@pytest.mark.parametrize(("model", "rate"), [("logreg", 0.05), ("mlp", 0.05), ("lstm", 0.5)])
@pytest.mark.long_cases("mlp-0.05")
def test_a_text_with_a_label_is_classified(model, rate, tmp_path):
    rng = np.random.default_rng(0)
    moods, filler = rng.choice(["glad", "cross"], 300), rng.choice(["the", "film", "was"], (300, 3))
    words = {"glad": "superb", "cross": "dull"}
    texts = [
        " ".join([*padding, words[mood]]) + f" {i}"
        for i, (padding, mood) in enumerate(zip(filler, moods, strict=True))
    ]
    table = pd.DataFrame({"review": texts, "label": moods})
    run = train(
        tmp_path,
        table,
        data__text_column="review",
        model__name=model,
        algorithm__name="fedavg",
        data__partition="iid",
        client__learning_rate=rate,
        stop__rounds=20,
        eval_every=20,
    )
    assert run.summary["test_accuracy"] > 0.95
    new = pd.DataFrame({"review": ["was the film dull 7", "film was was superb 12"]})
    assert run.predict(new)["prediction"].tolist() == ["cross", "glad"]


@pytest.mark.parametrize(("model", "rate"), [("logreg", 0.02), ("lstm", 0.1)])
def test_a_forecast(model, rate, tmp_path):
    hours = pd.date_range("2024-01-01", periods=400, freq="h")
    table = pd.DataFrame({"time": hours, "label": 500 + 100 * np.sin(np.arange(400) / 2.7)})
    run = train(
        tmp_path,
        table,
        data__window=4,
        model__loss="mse",
        model__name=model,
        algorithm__name="fedavg",
        stop__rounds=30,
        eval_every=30,
        client__learning_rate=rate,
        client__steps=10,
    )
    new = table[-84:].assign(label=lambda rows: rows["label"].where(rows.index < 399))
    found = run.predict(new)["prediction"]
    assert found.isna().tolist() == [True] * 4 + [False] * 80
    error = metrics.mean_absolute_error(table["label"][-80:], found[4:])
    assert error == pytest.approx(run.summary["test_mae"], rel=1e-3)
    assert error < table["label"].diff().abs().mean()  # the last value as the forecast


def test_with_privacy_all_is_fitted_on_the_reference(tmp_path):
    (public := patients(60, seed=1)).to_csv(tmp_path / "public.csv", index=False)
    settings = {
        "privacy__clip": 1.0,
        "privacy__noise_multiplier": 1.0,
        "algorithm__name": "fedbuff",
    }
    settings |= {"model__class_weight": "balanced", "stop__rounds": 1}
    with pytest.raises(afl.InputError, match=r"data\.reference"):
        afl.build(config_for(tmp_path, patients(), **settings))
    stored = []
    for name, table in (("a", patients()), ("b", patients(seed=2).replace("lung", "secret"))):
        config = config_for(tmp_path, table, data__reference=tmp_path / "public.csv", **settings)
        stored.append(
            (afl.run_experiment(config, tmp_path / name).path / "inputs.json").read_text()
        )
    assert stored[0] == stored[1]
    assert json.loads(stored[0])["scaling"]["mean"][0] == pytest.approx(public["age"].mean())


def test_a_private_run_stores_no_mean_of_its_clients(tmp_path):
    table = patients()[["age", "label", "client"]]
    run = train(
        tmp_path,
        table,
        privacy__clip=1.0,
        privacy__noise_multiplier=1.0,
        data__standardize=False,
        data__missing=None,
    )
    assert "means" not in (run.path / "inputs.json").read_text()
    with pytest.raises(afl.InputError, match="is a missing value"):
        run.predict(pd.DataFrame({"age": [50, None]}))


def test_unnamed_clients_are_scored_on_demand(tmp_path):
    run = afl.run_experiment(small_config(tmp_path, eval_per_client=True), tmp_path / "run")
    assert list(run.by_client().index) == list(range(6))
    assert run.by_client()["loss"].mean() == pytest.approx(run.summary["client_loss_mean"])
    with pytest.raises(afl.InputError, match="from a table"):
        run.predict(pd.DataFrame({"x": [1]}))


@pytest.mark.parametrize(
    ("label", "reference", "cause"),
    [(7, "public.csv", "a client has the label 7"), (1, "t.csv", "the clients' own rows")],
)
def test_a_reference_covers_no_secret(label, reference, cause, tmp_path):
    patients(60, seed=1).to_csv(tmp_path / "public.csv", index=False)
    (table := patients()).loc[1, "label"] = label
    config = config_for(tmp_path, table, privacy__clip=1.0, privacy__noise_multiplier=1.0)
    config.data.reference = tmp_path / reference
    with pytest.raises(afl.InputError, match=cause):
        afl.build(config)


def test_what_a_reference_lacks_and_what_is_no_number_are_named(tmp_path):
    table = pd.DataFrame({"sex": ["m", "f", "Male", None] * 10, "label": [0, 1] * 20})
    table["dose"] = np.arange(40) % 7 / 2
    table.to_csv(path := tmp_path / "t.csv", index=False)
    table[table.sex != "Male"].to_csv(public := tmp_path / "public.csv", index=False)
    notes = afl.data.read(path, reference=public, missing="mean").notes
    assert "20 missing or new values of 'sex', such as 'Male', became the mean." in notes
    table.drop(columns="dose").to_csv(public, index=False)
    with pytest.raises(afl.InputError, match=r"no column 'dose'.*data\.ignore_columns"):
        afl.data.read(path, reference=public, missing="mean")
    table.assign(dose=table.dose.mask(table.index < 9, "<0.5")).to_csv(path, index=False)
    with pytest.raises(afl.InputError, match=r"Correct it and \d more such cells"):
        afl.data.read(path, missing="mean")
