"""Whether joining helps each site: its scores, and their paired differences."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers import small_config
from sklearn.metrics import roc_auc_score

import afl_sim as afl


def write_sites(path, positives, rows=30, per_patient=1):
    rng, sites = np.random.default_rng(0), []
    for name, count in positives.items():
        ill = np.repeat(np.arange(rows // per_patient) < count, per_patient)
        columns = {"dose": rng.normal(size=rows) + ill, "label": 1 * ill, "client": name}
        sites.append(pd.DataFrame(columns))
    table = pd.concat(sites, ignore_index=True)
    if per_patient > 1:
        table["patient_id"] = table.index // per_patient
    table.to_csv(path, index=False)
    return str(path)


@pytest.mark.parametrize("per_patient", [1, 2])
def test_a_split_keeps_both_classes_on_both_sides_of_each_site(per_patient, tmp_path):
    sites = {"a": 2, "b": 3, "c": 8, "d": 30 // per_patient - 2}
    file, lacking = write_sites(tmp_path / "t.csv", sites, per_patient=per_patient), 0
    for seed in range(12):
        kept, drawn = (afl.data.read(file, seed=seed, keep_classes=keep) for keep in (True, False))
        for site in range(4):
            assert set(kept.test["y"][kept.test_clients == site]) == {0, 1}
            assert set(kept.train["y"][kept.clients == site]) == {0, 1}
            lacking += len(set(drawn.test["y"][drawn.test_clients == site])) < 2
        if per_patient > 1:
            assert (np.unique(kept.groups, return_counts=True)[1] == per_patient).all()
        elif np.bincount(drawn.test_clients).min() > 1:
            assert len(kept.test["y"]) == len(drawn.test["y"])
    assert lacking > 5


def test_one_sites_labels_do_not_move_anothers_rows(tmp_path):
    for seed in range(8):
        files = (write_sites(tmp_path / f"{n}.csv", {"a": n, "b": 2, "c": 2}) for n in (2, 15))
        first, second = (afl.data.read(file, seed=seed) for file in files)
        assert np.array_equal(*(data.train["x"][data.clients > 0] for data in (first, second)))


@pytest.mark.slow
def test_a_site_shows_the_seeds_that_have_an_auc(tmp_path, figures):
    file = write_sites(tmp_path / "t.csv", {"a": 1, "b": 10, "c": 15, "d": 20})
    configs = [
        small_config(tmp_path, seed=s, data__path=file, model__metrics="auc") for s in range(8)
    ]
    for config in configs:
        config.data.test_fraction = 0.4  # so that the one ill patient of site a is often tested
    cells = afl.run_sweep({"mine": configs}, tmp_path / "s")
    runs = [afl.load_run(tmp_path / "s" / folder) for folder in cells["folder"]]
    aucs = pd.concat([run.by_client()["auc"] for run in runs], axis=1)
    found = pd.read_csv(tmp_path / "s/by_client.csv", index_col="client")
    assert found["mine"].tolist() == pytest.approx(aucs.mean(axis=1).tolist())
    assert aucs.count(axis=1).tolist()[1:] == [8] * 3 and 0 < (count := aucs.loc["a"].count()) < 8
    assert found["notes"].dropna().to_dict() == {"a": f"{count} of 8 seeds"}


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 3])
def test_each_sites_difference_has_the_interval_of_a_paired_t_test(seeds, tmp_path, figures):
    file = write_sites(tmp_path / "t.csv", {"$a^$": 10, "b": 30}, rows=60)
    table = pd.read_csv(file).assign(split=np.where(np.arange(120) % 4, "train", "test"))
    table.to_csv(file, index=False)
    configs = {
        name: [
            small_config(tmp_path, seed=s, data__path=file, algorithm__name=name)
            for s in range(seeds)
        ]
        for name in ("local", "fedavg")
    }
    afl.run_sweep(configs, tmp_path / "s", metric="test_loss")
    found = pd.read_csv(tmp_path / "s/differences.csv", index_col="client")
    for site, test in table[table["split"] == "test"].groupby("client"):

        def losses(name, seed, test=test):
            answers = afl.load_run(tmp_path / f"s/{name},seed={seed}").predict(test).to_numpy()
            return -np.log(answers[np.arange(len(test)), 1 + test["label"]].astype(float))

        gains = np.array([losses("fedavg", seed) - losses("local", seed) for seed in range(seeds)])
        samples = [[*gains], [gains.mean(axis=1)] * (seeds > 1)]  # over rows, and over seeds
        halves = [
            [np.ptp(scipy.stats.ttest_1samp(x, 0).confidence_interval()) / 2 for x in sample]
            for sample in samples
        ]
        margin = np.sqrt(sum(np.mean(np.square(half)) for half in halves if half))
        expected = [gains.mean(), gains.mean() - margin, gains.mean() + margin, seeds, 15]
        columns = ["difference", "low", "high", "seeds", "test_rows"]
        assert found.loc[site, columns].tolist() == pytest.approx(expected, abs=1e-5)
    (axis,) = figures[0].axes
    assert [tick.get_text() for tick in axis.get_yticklabels()] == [
        "$a^$\n15 test rows",
        "b\n15 test rows",
    ]
    assert list(axis.containers[0].lines[0].get_xdata()) == pytest.approx(
        found["difference"].tolist()
    )
    figures[0].draw_without_rendering()  # which fails at a name that is taken for a formula


@pytest.mark.slow
def test_agreement_on_a_few_rows_is_not_shown_as_certain(tmp_path, figures):
    file = write_sites(tmp_path / "t.csv", {"a": 15, "b": 15})
    configs = [
        small_config(tmp_path, data__path=file, algorithm__name=k) for k in ("ca2fl", "fedvarp")
    ]
    afl.run_sweep(configs, tmp_path / "s")
    found = pd.read_csv(tmp_path / "s/differences.csv")
    assert found["difference"].tolist() == [0, 0]
    assert found["high"].tolist() == pytest.approx((3 / found["test_rows"]).tolist())


@pytest.mark.slow
def test_an_auc_on_three_events_has_two_degrees_of_freedom(tmp_path, figures):
    file = write_sites(tmp_path / "t.csv", {"a": 12, "b": 30}, rows=60)
    table = pd.read_csv(file).assign(split=np.where(np.arange(120) % 4, "train", "test"))
    table["dose"] *= np.where(table.client == "a", -1, 3)  # so that the two models disagree
    table.to_csv(file, index=False)
    settings = {"data__path": file, "model__metrics": "auc"}
    names = "local", "fedavg"
    configs = {x: small_config(tmp_path, algorithm__name=x, **settings) for x in names}
    cells = afl.run_sweep(configs, tmp_path / "s", metric="test_auc")
    test = table.query("split == 'test' and client == 'a'").reset_index()
    risks = [afl.load_run(tmp_path / "s" / x).predict(test).iloc[:, 2] for x in cells["folder"]]
    gains = [
        np.diff([roc_auc_score(test.label.drop(row), risk.drop(row)) for risk in risks])
        for row in test.index
    ]
    error = np.sqrt((len(test) - 1) * np.var(gains))
    found = pd.read_csv(tmp_path / "s/differences.csv", index_col="client").loc["a"]
    assert test.label.sum() == 3
    assert found["high"] - found["difference"] == pytest.approx(4.303 * error, rel=1e-3)
