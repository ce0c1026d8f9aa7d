"""Tables and arrays as other tools write them, and the record of what was made of them."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_same_bits, blobs, refused, small_config, succeeds

import afl_sim as afl

AGES = [30.5, 40.5, 50.5, 60.5, 70.5, 20.5]
CLEAN = {"age": AGES, "label": ["ill", "well"] * 3, "split": ["train"] * 5 + ["test"]}


def save(tmp_path, saving=None, **columns):
    pd.DataFrame(CLEAN | columns).to_csv(tmp_path / "t.csv", **{"index": False} | (saving or {}))
    return tmp_path / "t.csv"


def features(dataset):
    x = np.concatenate([dataset.train["x"], dataset.test["x"]])
    return dict(zip(dataset.feature_names, x.T.tolist(), strict=True))


@pytest.mark.parametrize("spelled", [[True, False], ["TRUE", "FALSE"], ["true", " False"]])
def test_truth_values_are_one_and_zero(spelled, tmp_path):
    assert features(afl.data.read(save(tmp_path, smokes=spelled * 3)))["smokes"] == [1, 0] * 3


@pytest.mark.parametrize(
    "saving", [{"index": True}, {"index": True, "sep": ";", "decimal": ","}, {"quoting": 2}]
)
def test_a_table_as_pandas_saves_it(saving, tmp_path):
    assert features(afl.data.read(save(tmp_path, saving))) == {"age": AGES}


def test_an_index_that_was_saved_twice_and_the_row_names_of_r(tmp_path):
    pd.read_csv(save(tmp_path, {"index": True})).to_csv(tmp_path / "twice.csv")
    lines = [f'"{i + 1}" {age} "{"ab"[i % 2]}"' for i, age in enumerate(AGES)]
    (tmp_path / "r.csv").write_text("\n".join(['"age" "label"', *lines]))
    for name in ("twice.csv", "r.csv"):
        dataset = afl.data.read(tmp_path / name)
        assert dataset.feature_names == ["age"] and "saved index" in dataset.notes[0]


def test_a_column_can_be_left_out(tmp_path):
    path = save(tmp_path, Height=[17, 4, 99, 23, 8, 1])
    assert features(afl.data.read(path, ignore_columns="Height")) == {"age": AGES}
    with pytest.raises(afl.InputError, match=r"ignore_columns names 'agee'.*age"):
        afl.data.read(path, ignore_columns=["Height", "agee"])


def test_a_category_is_one_hot_whatever_its_letter_case(tmp_path):
    dataset = afl.data.read(save(tmp_path, ward=["west", "east", "north", "West", "east", "north"]))
    assert features(dataset) == {
        "age": AGES,
        "ward_east": [0, 1, 0, 0, 1, 0],
        "ward_north": [0, 0, 1, 0, 0, 1],
        "ward_west": [1, 0, 0, 1, 0, 0],
    }


def test_free_text_is_no_category(tmp_path):
    (tmp_path / "t.csv").write_text(
        "note,label\n" + "".join(f"seen {i}x,{i % 2}\n" for i in range(40))
    )
    with pytest.raises(afl.InputError, match=r"'note' holds 32 different texts.*ignore_columns"):
        afl.data.read(tmp_path / "t.csv")


@pytest.mark.parametrize("slip", ["forty", "40 y", "4O"])
@pytest.mark.parametrize("missing", [None, "mean", "drop"])
def test_a_word_among_numbers_is_refused(slip, missing, tmp_path):
    with pytest.raises(afl.InputError, match=f"row 3, column 'age': '{slip}' is not a number"):
        afl.data.read(save(tmp_path, age=[30, slip, 50, 60, 70, 20]), missing=missing)


@pytest.mark.parametrize("mark", ["", "NA", "?", "n/a", "NaN", "#N/A", "None", "."])
def test_missing_values(mark, tmp_path):
    path = save(tmp_path, age=[10, mark, 20, 30, 40, 1000])
    with pytest.raises(afl.InputError, match=r"row 3, column 'age'.*data\.missing"):
        afl.data.read(path)
    # The test row's 1000 must not enter the mean.
    assert features(afl.data.read(path, missing="mean"))["age"] == [10, 25, 20, 30, 40, 1000]
    assert features(afl.data.read(path, missing="drop"))["age"] == [10, 20, 30, 40, 1000]


def test_a_missing_category_gets_the_shares_of_the_others(tmp_path):
    dataset = afl.data.read(save(tmp_path, sex=["f", "", "f", "f", "m", "m"]), missing="mean")
    assert (features(dataset)["sex_f"][1], features(dataset)["sex_m"][1]) == (0.75, 0.25)


def test_clients_and_labels_that_have_been_through_floats(tmp_path):
    path = save(tmp_path, client=["1", "1.0", "2.00", "2", "1.5", ""], label=["0", "1.0", "1"] * 2)
    dataset = afl.data.read(path)
    assert (dataset.client_names, dataset.class_names) == (["1", "1.5", "2"], ["0", "1"])


@pytest.mark.parametrize("above", ["sep=;\n", 'Visits, "2026\n\n', "# age and label\n;;\n"])
def test_lines_above_the_header(above, tmp_path):
    path = save(tmp_path, {"sep": ";"})
    path.write_text(above + path.read_text())
    assert features(afl.data.read(path)) == {"age": AGES}


def test_a_fault_far_down_a_long_table_has_its_row(tmp_path):
    lines = ["1.5,2,0", "2.5,3,1"] * 200_000
    lines[-2] = "1.5,two,0"
    (tmp_path / "t.csv").write_text("\n".join(["a,b,label", *lines]))
    with pytest.raises(afl.InputError, match="row 400000, column 'b': 'two'"):
        afl.data.read(tmp_path / "t.csv")


def test_the_plan_and_the_folder_say_what_was_chosen(tmp_path):
    path = save(tmp_path, {"index": True}, ward=["a", "b"] * 3, age=[1.5, "?", 2, 3, 4, 5], no=AGES)
    flags = [f"--config.data.path={path}", "--config.num_clients=2", "--config.plots=false"]
    assert "data.missing" in refused(*flags, "--dry_run")
    flags += ["--config.data.missing=mean", "--config.data.ignore_columns=no"]
    plan = succeeds(*flags, "--dry_run")
    succeeds(*flags, "--config.stop.rounds=1", f"--workdir={tmp_path}/run")
    stored = json.loads((tmp_path / "run/config.json").read_text())
    assert stored["feature_names"] == ["age", "ward_a", "ward_b"]
    assert "age, ward_a, ward_b" in plan and all(note in plan for note in stored["data_notes"])
    for words in ("'no' was left out", "saved index", "one-hot", "1 missing values of 'age'"):
        assert words in plan


def build(tmp_path, arrays, **settings):
    np.savez(tmp_path / "own.npz", **arrays)
    return afl.build(small_config(tmp_path, data__path=str(tmp_path / "own.npz"), **settings))


@pytest.mark.parametrize(
    "spell",
    [
        lambda y: 2 * y - 1,
        lambda y: y[:, None],
        lambda y: 2.0 * y[:, None] - 1,
        lambda y: np.eye(2)[y],
        lambda y: y == 1,
    ],
)
def test_labels_as_other_benchmarks_store_them(spell, tmp_path):
    clean = blobs(classes=2)
    spelled = clean | {key: spell(clean[key]) for key in ("y_train", "y_test")}
    one, other = (build(tmp_path, arrays).data for arrays in (clean, spelled))
    assert_same_bits((one.train, one.test, one.clients), (other.train, other.test, other.clients))


def test_channels_first_can_be_moved(tmp_path, caplog):
    arrays = blobs(shape=(3, 16, 16))
    moved = build(tmp_path, arrays, data__channel_axis=1).data.train["x"]
    assert not caplog.text
    assert_same_bits(moved, arrays["x_train"].transpose(0, 2, 3, 1))


@pytest.mark.parametrize("axis", [1, 2])
def test_sensor_channels_get_scales_of_their_own(axis, tmp_path):
    arrays = blobs(shape=(20, 2))
    for key in ("x_train", "x_test"):
        arrays[key] = np.moveaxis(arrays[key] + np.float32([1, 1e5]), 2, axis)
    data = build(tmp_path, arrays, data__channel_axis=axis).data
    x = np.asarray(data.preprocess(data.train)["x"])
    assert_close((x.mean(axis=(0, 1)), x.std(axis=(0, 1))), (np.zeros(2), np.ones(2)), 1e-2)


def test_further_arrays_reach_a_task_or_are_warned_of(tmp_path, caplog):
    arrays = blobs() | {"weight_train": np.ones(120), "weight_test": np.full(30, 7.0)}
    task = afl.Task(lambda key: 0.0, lambda w, batch, key: w + batch["weight"])
    sim = build(tmp_path, arrays, model__task=task)
    assert sim.evaluate(sim.init()) == {"test_loss": 7} and not caplog.text
    build(tmp_path, arrays | {"x_val": np.ones(3)})
    assert "weight are not used" in caplog.text and "x_val are not used" in caplog.text


def test_underscores_and_the_word_inf_make_no_numbers(tmp_path):
    path = save(
        tmp_path, band=["18_25", "5_9"] * 3, side=["Inf", "Sup"] * 3, label=["1_11", "11_1"] * 3
    )
    dataset = afl.data.read(path)
    assert dataset.feature_names == ["age", "band_18_25", "band_5_9", "side_inf", "side_sup"]
    assert dataset.class_names == ["11_1", "1_11"]


def test_commas_in_one_column_say_nothing_of_another(tmp_path):
    dataset = afl.data.read(save(tmp_path, age=[1.125, 1.875] * 3, chosen=["1,2", "1,3"] * 3))
    assert features(dataset)["age"] == [1.125, 1.875] * 3
    assert "'1,2' was read as the number 1.2" in dataset.notes[0]


def test_labels_that_are_mostly_missing_are_still_numbers(tmp_path):
    dataset = afl.data.read(
        save(tmp_path, label=["1", ".", ".", "", "-", "0"]), missing="drop", unseen_classes=True
    )
    assert dataset.class_names == ["0", "1"]


def test_a_saved_index_of_two_levels(tmp_path):
    pd.DataFrame(CLEAN, index=[list("aabbcc"), [0, 1] * 3]).to_csv(tmp_path / "t.csv")
    assert features(afl.data.read(tmp_path / "t.csv")) == {"age": AGES}
