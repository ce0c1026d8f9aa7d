"""Every reader keeps a given split, and draws one that does not leak."""

import numpy as np
import pandas as pd
import pytest
from helpers import small_config
from PIL import Image

import afl_sim as afl


def noise(count, **columns):
    """`a` names each row, so that a test can tell where it went."""
    rng = np.random.default_rng(0)
    usual = {"a": rng.permutation(count) + 0.5, "label": np.arange(count) % 2}
    return pd.DataFrame(usual | columns)


def read(tmp_path, table, **options):
    table.to_csv(tmp_path / "t.csv", index=False)
    return afl.data.read(tmp_path / "t.csv", **options)


def sides(tmp_path, table, **options):
    found = read(tmp_path, table, **options)
    place = found.feature_names.index("a")
    return [table[table.a.isin(split["x"][:, place])] for split in (found.train, found.test)]


@pytest.mark.parametrize("name", ["patient_id", "Subject No"])
def test_an_ignored_identifier_still_groups(name, tmp_path):
    train, test = sides(tmp_path, noise(200, **{name: np.arange(200) // 5}), ignore_columns=name)
    assert len(test) and not set(train[name]) & set(test[name])


def test_a_person_who_is_kept_as_a_feature_needs_a_choice_of_split(tmp_path):
    table = noise(200, patient_id=np.arange(200) // 5)
    with pytest.raises(afl.InputError, match="learn each one's label by heart"):
        read(tmp_path, table, keep_columns="patient_id")
    train, test = sides(tmp_path, table, keep_columns="patient_id", group_column="patient_id")
    assert len(test) and not set(train.patient_id) & set(test.patient_id)
    assert read(tmp_path, table, keep_columns="patient_id", group_column=False).groups is None
    things = table.rename(columns={"patient_id": "drug_id"})
    assert read(tmp_path, things, keep_columns="drug_id").groups is None


def test_an_ignored_date_still_orders(tmp_path):
    table = noise(100, day=pd.date_range("2024-01-01", periods=100))
    train, test = sides(tmp_path, table, ignore_columns="day")
    assert train.day.max() < test.day.min()


def test_stores_that_span_the_days_are_split_as_the_user_says(tmp_path):
    days = pd.date_range("2024-01-01", periods=50).repeat(20)
    table = noise(1000, store_id=np.arange(1000) % 20, date=days)
    for both in ({}, {"time_column": "date", "group_column": "store_id"}):
        with pytest.raises(afl.InputError, match="span the times"):
            read(tmp_path, table, **both)
    for options in ({"time_column": "date"}, {"group_column": False}):
        train, test = sides(tmp_path, table, **options)
        assert train.date.max() <= test.date.min()
    for options in ({"group_column": "store_id"}, {"time_column": False}):
        train, test = sides(tmp_path, table, **options)
        assert len(test) and not set(train.store_id) & set(test.store_id)


@pytest.mark.parametrize(
    "names",
    [
        ("NETTrain+.csv", "NETTest+.csv"),
        ("kddtrain.csv", "kddtest.csv"),
        ("UNSW_training-set.csv", "UNSW_testing-set.csv"),
        ("train.txt", "test.txt", "README.txt"),
        ("Training Data/a.csv", "Test Data/a.csv"),
    ],
)
def test_the_names_of_files_give_their_split(names, tmp_path):
    table = noise(30)
    for name, rows in zip(names, (table[:12], table[12:], table[:1]), strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        rows.to_csv(tmp_path / name, index=False)
    found = afl.data.read(tmp_path)
    assert found.test["x"][:, 0].tolist() == table.a[12:].tolist()
    assert len(found.train["x"]) == 12 and found.client_names is None


def test_a_name_that_only_holds_the_word_is_a_client(tmp_path):
    for name in ("Contest", "Strain"):
        noise(20).to_csv(tmp_path / f"{name}.csv", index=False)
    assert afl.data.read(tmp_path, group_column=False).client_names == ["Contest", "Strain"]


@pytest.mark.parametrize("formats", [["png"] * 3, ["png", "bmp", "tiff"]])
def test_copies_of_an_image_stay_on_one_side(formats, tmp_path):
    for grey in range(30):
        (folder := tmp_path / "photos" / "ab"[grey % 2]).mkdir(parents=True, exist_ok=True)
        for copy, suffix in enumerate(formats):
            Image.new("L", (2, 2), grey).save(folder / f"{grey}-{copy}.{suffix}")
    config = small_config(tmp_path, data__path=tmp_path / "photos", data__partition="iid")
    config.data.validation_fraction, config.num_clients, config.schedule.buffer_size = 0.3, 2, 2
    data = afl.build(config).data
    greys = [set(split["x"].ravel()) for split in (data.train, data.validation, data.test)]
    assert all(greys) and sum(map(len, greys)) == 30


def test_a_class_that_only_the_given_test_set_has_is_refused(tmp_path):
    table = noise(20, split=["train"] * 12 + ["test"] * 8).assign(label=[0, 1] * 8 + [2] * 4)
    with pytest.raises(afl.InputError, match="no training example has: '2'"):
        read(tmp_path, table)
    assert read(tmp_path, table, unseen_classes=True).class_names == ["0", "1", "2"]
    x, y = table[["a"]].to_numpy(), table.label.to_numpy()
    np.savez(
        path := tmp_path / "t.npz", x_train=x[:12], y_train=y[:12], x_test=x[12:], y_test=y[12:]
    )
    with pytest.raises(afl.InputError, match="no training example has: '2'"):
        afl.build(small_config(tmp_path, data__path=path))


@pytest.mark.parametrize("gap", ["NA", "null"])
def test_a_missing_client_is_refused_unless_it_is_a_name(gap, tmp_path):
    table = noise(30, client=["EU", gap, "Asia"] * 10)
    with pytest.raises(afl.InputError, match=r"missing value.*add client to data\.keep_columns"):
        read(tmp_path, table)
    assert gap in read(tmp_path, table, keep_columns="client").client_names
