"""Splits that do not flatter: identifiers, groups, copies and time."""

import numpy as np
import pandas as pd
import pytest
from helpers import small_config
from hypothesis import given
from hypothesis import strategies as st

import afl_sim as afl
from afl_sim.base.seeding import Stream


def noise(count, seed=0):
    """`a` names each row, so that a test can tell where it went."""
    rng = np.random.default_rng(seed)
    columns = {"a": np.arange(count) + 0.5, "b": rng.normal(size=count).round(4)}
    return pd.DataFrame(columns | {"label": rng.integers(2, size=count)})


def read(tmp_path, table, **options):
    table.to_csv(tmp_path / "t.csv", index=False)
    return afl.data.read(tmp_path / "t.csv", **options)


def sides(tmp_path, table, **settings):
    """The table's rows for training, validation and testing, as a simulation has them."""
    table.to_csv(path := tmp_path / "t.csv", index=False)
    config = small_config(tmp_path, data__path=path, data__validation_fraction=0.25, **settings)
    data = afl.build(config).data
    place = data.feature_names.index("a")
    parts = data.train, data.validation, data.test
    return [table.iloc[part["x"][:, place].astype(int)] for part in parts]


def assert_apart(parts, column):
    values = [set(part[column]) for part in parts]
    assert all(values) and sum(map(len, values)) == len(set().union(*values))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", np.arange(200) + 1000),
        ("visit_no", 7 * np.arange(200)),
        ("code", [f"P-{i:04}" for i in range(200)]),
        ("PassengerId", np.arange(200)),
        ("counter", np.arange(200) + 1),
    ],
)
def test_an_identifier_is_left_out_unless_it_is_kept(name, values, tmp_path):
    table = noise(200).sort_values("label").assign(**{name: values})
    dataset = read(tmp_path, table)
    assert dataset.feature_names == ["a", "b"]
    assert f"{name.lower()!r} was left out as an identifier" in dataset.notes[0]
    if name != "code":
        assert name.lower() in read(tmp_path, table, keep_columns=name).feature_names


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("income", np.random.default_rng(0).choice(np.arange(20_000, 90_000), 24, replace=False)),
        ("fluid", np.arange(24) * 13),
        ("ward_id", np.arange(24) % 2),
        ("air_quality_index", np.arange(24) * 3),
        ("age", 20 + np.random.default_rng(0).permutation(30)[:24]),
    ],
)
def test_a_measurement_stays(name, values, tmp_path):
    assert name in read(tmp_path, noise(24).assign(**{name: values})).feature_names


@pytest.mark.parametrize(
    ("name", "settings"), [("patient_id", {}), ("household", {"data__group_column": "Household"})]
)
@pytest.mark.parametrize("has_sites", [False, True])
def test_a_group_stays_on_one_side_of_every_split(name, settings, has_sites, tmp_path):
    table = noise(400).assign(**{name: np.random.default_rng(1).permutation(400) // 5})
    if has_sites:  # and a patient may visit several
        table["client"] = np.arange(400) % 3
    parts = sides(tmp_path, table, **settings)
    assert_apart(parts, name)
    assert 70 <= len(parts[2]) <= 90 and 65 <= len(parts[1]) <= 95


@pytest.mark.parametrize(
    ("name", "spelling"),
    [("StudentID", "{}"), ("patient_nbr", "{}"), ("USUBJID", "{}"), ("who", "P-{:04}")],
)
def test_repeated_ids_under_other_names_make_groups(name, spelling, tmp_path):
    table = noise(300).assign(**{name: [spelling.format(i // 10) for i in range(300)]})
    assert_apart(sides(tmp_path, table.assign(doctor_id=np.arange(300) % 29)), name)


def test_each_sites_own_numbering_makes_no_groups(tmp_path):
    table = noise(150).assign(client=["x"] * 100 + ["y"] * 50, patient_id=[*range(100), *range(50)])
    assert read(tmp_path, table.drop(index=7)).groups is None


def test_groups_that_swallow_the_table_are_refused(tmp_path):
    table = noise(100).assign(site=[0] * 98 + [1, 2], when=1_700_000_000 - np.arange(100))
    with pytest.raises(afl.InputError, match="group_column gives groups that are too large"):
        read(tmp_path, table, group_column="site")


def test_copies_of_a_text_stay_on_one_side(tmp_path):
    table = pd.DataFrame(
        {"text": [f"offer {i % 50}" for i in range(150)], "label": np.arange(150) % 2}
    )
    dataset = read(tmp_path, table, text_column="text")
    assert not {*map(bytes, dataset.train["x"])} & {*map(bytes, dataset.test["x"])}


def test_several_series_in_any_order_are_kept_apart_and_tested_on_their_future(tmp_path):
    days = pd.date_range("2024-01-01", periods=20)
    rows = [(store, day, 100 * store + k + 0.5) for store in range(3) for k, day in enumerate(days)]
    table = pd.DataFrame(rows, columns=["store_id", "date", "label"]).sample(frac=1, random_state=0)
    dataset = read(tmp_path, table, window=2)
    earlier = dataset.train["x"][..., dataset.feature_names.index("label")]
    np.testing.assert_array_equal(earlier, dataset.train["y"][:, None] - [2, 1])
    assert (dataset.train["y"] % 100).max() < (dataset.test["y"] % 100).min() == 16.5
    with pytest.raises(afl.InputError, match="comes twice in one series"):
        read(tmp_path, table.rename(columns={"store_id": "shop"}), window=2)


def test_groups_can_be_switched_off_and_a_given_split_must_respect_them(tmp_path):
    table = noise(100).assign(patient_id=np.arange(100) // 5)
    assert read(tmp_path, table, group_column=False).groups is None
    table["split"] = ["train", "test"] * 50
    with pytest.raises(afl.InputError, match="'patient_id': '0' is on both sides"):
        read(tmp_path, table, group_column="patient_id")


@pytest.mark.parametrize("with_ids", [False, True])
def test_copies_stay_on_one_side(with_ids, tmp_path):
    table = noise(80).sample(400, replace=True, random_state=0)
    table = table.assign(id=range(400)) if with_ids else table
    table.to_csv(path := tmp_path / "t.csv", index=False)
    data = afl.build(small_config(tmp_path, data__path=path, data__validation_fraction=0.2)).data
    parts = [pd.DataFrame(part["x"]) for part in (data.train, data.validation, data.test)]
    assert_apart(parts, 0)


def test_a_coarse_table_is_split_as_any_other(tmp_path):
    table = pd.DataFrame(
        np.random.default_rng(0).integers(2, size=(500, 4)), columns=[*"abc", "label"]
    )
    test = Stream.SPLIT.rng(0).permutation(500) < 100
    dataset = read(tmp_path, table)
    np.testing.assert_array_equal(dataset.test["x"], table[test][list("abc")])
    np.testing.assert_array_equal(dataset.train["y"], table["label"][~test])


@pytest.mark.parametrize("order", [1, -1])
def test_each_clients_latest_rows_are_held_out(order, tmp_path):
    hours = pd.date_range("2024-03-01", periods=100, freq="h")
    table = noise(200).assign(client=["x"] * 100 + ["y"] * 100)
    table["when"] = [*hours[::order], *(hours + pd.Timedelta(days=30))[::order]]
    for client in "xy":
        train, validation, test = (p["when"][p["client"] == client] for p in sides(tmp_path, table))
        assert (len(train), len(validation), len(test)) == (60, 20, 20)
        assert train.max() < validation.min() and validation.max() < test.min()


def test_a_named_time_needs_no_order_and_one_moment_stays_together(tmp_path):
    table = noise(200).assign(season=np.random.default_rng(0).permutation(200) // 8)
    train, _, test = sides(tmp_path, table, data__time_column="season", data__partition="iid")
    assert train["season"].max() < test["season"].min() == 20 and len(test) == 40


def test_dates_in_no_order_leave_the_split_random(tmp_path):
    born = pd.Timestamp("1950-01-01") + pd.to_timedelta(
        np.random.default_rng(0).permutation(100) * 99, "D"
    )
    assert read(tmp_path, noise(100).assign(born=born)).times is None


def test_a_window_is_the_clients_earlier_rows_with_their_labels(tmp_path):
    table = pd.DataFrame({"client": ["x", "y"] * 20, "load": np.arange(40.0) + 0.5})
    table["label"] = 100 + table["load"]
    dataset = read(tmp_path, table, window=3, numeric_labels=True)
    assert dataset.feature_names == ["label", "load"] and len(dataset.train["y"]) == 2 * (16 - 3)
    for part in (dataset.train, dataset.test):
        np.testing.assert_array_equal(part["x"][..., 0], part["y"][:, None] - [6, 4, 2])
        np.testing.assert_array_equal(part["x"][..., 1], part["x"][..., 0] - 100)
    assert dataset.test["y"].min() == 132.5
    with pytest.raises(afl.InputError, match="window is too long"):
        read(tmp_path, table, window=16)


@given(st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=1, max_size=40), st.floats(0, 0.99))
def test_holding_out_never_parts_a_group_or_empties_a_client(rows, fraction):
    clients, groups, times = np.array(rows).T
    clients = np.unique(clients % 4, return_inverse=True)[1]
    for given_times in (None, times):
        held = afl.data.hold_out(clients, fraction, groups=groups, times=given_times)
        assert not set(groups[held]) & set(groups[~held]) and set(clients[~held]) == set(clients)
