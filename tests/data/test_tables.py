"""Tables of every kind, with cells as people write them."""

import gzip
import json

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_bits

import afl_sim as afl

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x1": RNG.normal(size=30).round(3), "x2": RNG.integers(90, size=30) + 1})
TABLE["label"] = np.arange(30) % 2


def read(tmp_path, content, name="t.csv", **options):
    text = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
    (tmp_path / name).write_text(text, encoding="utf-8")
    return afl.data.read(tmp_path / name, **options)


def columns(dataset):
    return pd.DataFrame(dataset.train["x"], columns=dataset.feature_names)


def in_order(**cells):
    """A table whose rows are all for training, but for a copy of the first."""
    table = pd.DataFrame(cells).assign(split="train")
    table = table if "label" in table else table.assign(label=np.arange(len(table)) % 2)
    return pd.concat([table, table.iloc[:1].assign(split="test")])


def assert_is_the_table(dataset, tmp_path):
    clean = read(tmp_path, TABLE, "clean.csv")
    assert_same_bits((dataset.train, dataset.test), (clean.train, clean.test))


def as_libsvm(path):
    path.write_text("".join(f"{y:g} 1:{a} 2:{b}\n" for a, b, y in TABLE.to_numpy()))


WRITERS = {
    "t.json": lambda path: TABLE.to_json(path, orient="records", indent=2),
    "t.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "t.jsonl.gz": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "t.csv.gz": lambda path: path.write_bytes(gzip.compress(TABLE.to_csv(index=False).encode())),
    "T.CSV.zip": lambda path: TABLE.to_csv(path, index=False),
    "t.tsv.xz": lambda path: TABLE.to_csv(path, index=False, sep="\t"),
    "t.xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2, startcol=1),
    "t.parquet": lambda path: TABLE.to_parquet(path),
    "t.libsvm": as_libsvm,
    "a9a": as_libsvm,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_arrays(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_is_the_table(afl.data.read(tmp_path / name), tmp_path)


def test_a_file_without_a_header_or_in_another_encoding(tmp_path):
    text = TABLE.to_csv(index=False, header=False)
    with pytest.raises(afl.InputError, match=r"data\.column_names"):
        read(tmp_path, text)
    assert_is_the_table(read(tmp_path, text, column_names="x1,x2,label"), tmp_path)
    with pytest.raises(afl.InputError, match="column_names needs 3 names"):
        read(tmp_path, text, column_names="x1,label")
    TABLE.rename(columns={"x1": "größe"}).to_csv(path := tmp_path / "t.csv", encoding="cp1252")
    with pytest.raises(afl.InputError, match=r"data\.encoding"):
        afl.data.read(path)
    assert afl.data.read(path, encoding="cp1252").feature_names == ["größe", "x2"]


@pytest.mark.parametrize(
    ("place", "row"),
    [(1, "kg,cm,"), (1, "[mg/l],[%],[class]"), (31, "Total,1234,15"), (31, "MEAN:,4,")],
)
def test_a_row_of_units_or_totals_is_left_out(place, row, tmp_path):
    lines = TABLE.to_csv(index=False).splitlines()
    dataset = read(tmp_path, "\n".join([*lines[:place], row, *lines[place:]]))
    assert_is_the_table(dataset, tmp_path)
    assert f"row {place + 1}, was left out" in dataset.notes[0]


@pytest.mark.parametrize(
    "spelling", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y", "%Y%m%d", "%d-%b-%y"]
)
def test_dates_become_a_few_numbers(spelling, tmp_path):
    days = pd.date_range("2024-02-01", periods=28)
    found = columns(read(tmp_path, in_order(day=days.strftime(spelling))))
    assert list(found) == ["day_days", "day_weekday_cos", "day_weekday_sin"]
    assert found["day_days"].tolist() == list(range(28))
    assert found["day_weekday_sin"][:7].tolist() == found["day_weekday_sin"][7:14].tolist()


def test_dates_whose_order_is_open_are_refused(tmp_path):
    with pytest.raises(afl.InputError, match="may have its day or its month first"):
        read(tmp_path, in_order(day=["01/02/2024", "03/02/2024", "05/02/2024"]))


@pytest.mark.parametrize(("start", "step"), [(1_700_000_000, 0.125), (1_700_000_000_000, 1)])
def test_large_numbers_keep_their_differences(start, step, tmp_path):
    found = columns(read(tmp_path, in_order(time=start + step * np.arange(800))))
    assert found["time_offset"].tolist() == (step * np.arange(800)).tolist()


@pytest.mark.parametrize(
    ("tested", "named"),
    [(["ripe.", "raw."], r"'ripe\.'"), (["1", "0"], "no training example has: '0', '1'")],
)
def test_labels_that_the_test_file_spells_otherwise_are_refused(tested, named, tmp_path):
    TABLE.assign(label=["ripe", "raw"] * 15).to_csv(tmp_path / "train.csv", index=False)
    TABLE[:4].assign(label=tested * 2).to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(afl.InputError, match=named):
        afl.data.read(tmp_path)


def test_an_accent_is_one_letter_however_it_was_typed(tmp_path):
    names = ["Zo\u00eb", "Zoe\u0308", "Al", "Al"]
    dataset = read(tmp_path, in_order(label=names, town=names, client=names))
    assert dataset.class_names == dataset.client_names == ["Al", "Zo\u00eb"]
    assert dataset.feature_names == ["town_al", "town_zo\u00eb"]


@pytest.mark.parametrize("mark", ["NA", "N/A", "?", "null"])
def test_a_missing_label_is_no_class(mark, tmp_path):
    table = in_order(v=[1, 2, 3, 4], label=["ill", mark, "well", "ill"])
    with pytest.raises(afl.InputError, match=r"row 3, column 'label'.* is a missing value"):
        read(tmp_path, table)
    assert read(tmp_path, table, missing="mean").class_names == ["ill", "well"]


@pytest.mark.parametrize("mark", ["NA", "?", "nan", ""])
def test_a_missing_label_in_an_npz_is_no_class(mark, tmp_path):
    x, y = np.arange(4.0)[:, None], np.array(["ill", mark, "well", "ill"])
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x[2:], y_test=y[2:])
    with pytest.raises(afl.InputError, match=r"d\.npz.*the label .* is a missing value"):
        afl.data.read(tmp_path / "d.npz")


def test_a_client_whose_rows_are_all_dropped_is_named_and_not_counted(tmp_path):
    table = pd.DataFrame({"client": list("abc") * 10, "v": np.arange(30.0), "label": [0, 1] * 15})
    table.loc[table["client"] == "b", "v"] = np.nan
    dataset = read(tmp_path, table, missing="drop")
    assert "No row is left of the clients b." in " ".join(dataset.notes)
    assert list(dataset.client_names) == ["a", "c"]
    assert len(dataset.train["y"]) + len(dataset.test["y"]) == 20


@pytest.mark.parametrize("cells", [["YES", "no", "Yes"], ["yes", "FALSE", "True"]])
def test_yes_and_no_are_truth_values(cells, tmp_path):
    assert columns(read(tmp_path, in_order(smokes=cells))).to_dict("list") == {"smokes": [1, 0, 1]}


def test_amounts_with_a_sign_are_numbers_and_never_identifiers(tmp_path):
    amounts = np.arange(40) * 100.5
    for spelling in ("${:,.2f}", "{} %"):
        table = in_order(cost=list(map(spelling.format, amounts)), age=amounts)
        assert columns(read(tmp_path, table))["cost"].tolist() == amounts.tolist()
    with pytest.raises(afl.InputError, match="without their units"):
        read(tmp_path, in_order(mass=[f"{amount}kg" for amount in amounts], age=amounts))


def test_a_kept_column_of_numbers_and_words_is_a_category(tmp_path):
    table = in_order(rooms=["1", "2", "4+"])
    with pytest.raises(afl.InputError, match=r"data\.keep_columns"):
        read(tmp_path, table)
    found = columns(read(tmp_path, table, keep_columns="rooms"))
    np.testing.assert_array_equal(found[["rooms_1", "rooms_2", "rooms_4+"]], np.eye(3))


def test_nested_records_give_a_column_for_each_field(tmp_path):
    records = [{"lab": {"x1": a, "x2": b}, "label": y} for a, b, y in TABLE.to_numpy().tolist()]
    assert_is_the_table(read(tmp_path, json.dumps(records), "t.json"), tmp_path)


def test_a_point_between_semicolons_is_thousands_or_refused(tmp_path):
    text = "v;w;label;split\n882;{};0;train\n2.566;1;1;train\n3;1;0;test"
    with pytest.raises(afl.InputError, match=r"'2\.566' may mark decimals or thousands"):
        read(tmp_path, text.format("2"))
    assert columns(read(tmp_path, text.format("0,5")))["v"].tolist() == [882, 2566]
    assert columns(read(tmp_path, text.format("0.5")))["v"].tolist() == pytest.approx([882, 2.566])


@pytest.mark.parametrize("mark", ["Infinity", "#DIV/0!", "-inf", "#VALUE!"])
def test_a_failed_calculation_is_a_gap(mark, tmp_path):
    table = in_order(ratio=[1, mark, 3])
    assert columns(read(tmp_path, table, missing="mean"))["ratio"].tolist() == [1, 2, 3]
    assert columns(read(tmp_path, table, missing="drop"))["ratio"].tolist() == [1, 3]


@pytest.mark.parametrize("header", ["dose,dose,label", "Dose,DOSE ,label"])
def test_a_header_may_repeat_a_name(header, tmp_path):
    dataset = read(tmp_path, TABLE.to_csv(index=False).replace("x1,x2,label", header))
    assert dataset.feature_names == ["dose", "dose (2)"]
    assert_is_the_table(dataset, tmp_path)


@pytest.mark.parametrize("missing", ["drop", "mean"])
@pytest.mark.parametrize("row", ["0.5,3", "0.5"])
def test_a_short_row_without_a_label_is_left_out(missing, row, tmp_path):
    assert_is_the_table(read(tmp_path, TABLE.to_csv(index=False) + row, missing=missing), tmp_path)


@pytest.mark.parametrize("quotes", [['"Tis so'], ['"Tis so', 'he said"']])
def test_a_quote_in_a_tsv_swallows_no_rows(quotes, tmp_path):
    texts = [f"line {i}" for i in range(12)]
    texts[2 : 2 + 3 * len(quotes) : 3] = quotes
    lines = "".join(f"{text}\t{i % 2}\n" for i, text in enumerate(texts))
    dataset = read(tmp_path, "text\tlabel\n" + lines, "t.tsv", text_column="text")
    assert len(dataset.train["y"]) + len(dataset.test["y"]) == 12


def test_a_feature_that_one_file_lacks_is_not_filled_in(tmp_path):
    TABLE.to_csv(tmp_path / "north.csv", index=False)
    TABLE.drop(columns="x2").to_csv(tmp_path / "south.csv", index=False)
    with pytest.raises(afl.InputError, match=r"Only one of .* has the column 'x2'"):
        afl.data.read(tmp_path, missing="mean")
    assert afl.data.read(tmp_path, ignore_columns="x2").client_names == ["north", "south"]


@pytest.mark.parametrize("label", ["y", "label"])
def test_sliding_windows_with_their_next_character(label, tmp_path):
    speeches = {
        "Lear": "blow, winds, and crack your cheeks! rage",
        "Puck": "if we shadows have offended, think but s",
    }
    rows = [
        (who, text[i : i + 10], text[i + 10]) for who, text in speeches.items() for i in range(30)
    ]
    table = pd.DataFrame(rows, columns=["character_id", "x", label])
    dataset = read(tmp_path, table, text_column="x", client_column="character_id")
    letters = np.array(dataset.vocabulary)
    assert "".join(letters[dataset.test["y"][:, -1]]) == "! rage" + " but s"
    assert (dataset.train["y"][:, :-1] == -100).all() and dataset.client_names == ["Lear", "Puck"]


def write_published(path, labels):
    import pyarrow.parquet

    table = pyarrow.Table.from_pandas(TABLE[: len(labels)].assign(label=labels))
    facts = {"info": {"features": {"label": {"names": ["negative", "positive"]}}}}
    pyarrow.parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(facts)}), path
    )


@pytest.mark.parametrize("training", [[0, 1] * 5, [0, 1] * 5 + [-1]])
def test_a_benchmark_with_hidden_test_labels(training, tmp_path):
    for split, labels in {"train": training, "validation": [1, 0, 1], "test": [-1] * 4}.items():
        write_published(tmp_path / f"{split}-00000-of-00001.parquet", labels)
    dataset = afl.data.read(tmp_path)
    assert dataset.class_names == ["negative", "positive"]
    assert (dataset.train["y"].tolist(), dataset.test["y"].tolist()) == ([0, 1] * 5, [1, 0, 1])


@pytest.mark.parametrize("names", [["0000", "0001"], ["part-00000-a1", "part-00001-a1"]])
def test_shards_are_no_clients(names, tmp_path):
    (tmp_path / "train").mkdir()
    for name, part in zip(names, (TABLE[:15], TABLE[15:]), strict=True):
        part.to_parquet(tmp_path / f"train/{name}.parquet", index=False)
    dataset = afl.data.read(tmp_path)
    assert dataset.clients is None
    assert_is_the_table(dataset, tmp_path)


def write_hdf5(path, clients):
    with h5py.File(path, "w") as file:
        for client in clients:
            file[f"examples/{client}/image"], file[f"examples/{client}/label"] = np.eye(2), [0, 1]


@pytest.mark.parametrize(
    ("tested", "are_matched"), [(range(2), False), (range(10), True), ([3, 7], True)]
)
def test_test_clients_with_a_numbering_of_their_own(tested, are_matched, tmp_path):
    write_hdf5(tmp_path / "fed_cifar100_train.h5", range(10))
    write_hdf5(tmp_path / "fed_cifar100_test.h5", tested)
    assert (afl.data.read(tmp_path).test_clients is not None) == are_matched


@pytest.mark.parametrize("other", ["fed_emnist_digitsonly", "copy_of_fed_emnist"])
def test_two_sets_in_one_folder_are_refused(other, tmp_path):
    for name in (
        f"{stem}_{split}.h5" for stem in ("fed_emnist", other) for split in ("train", "test")
    ):
        write_hdf5(tmp_path / name, ["f0", "f1"])
    with pytest.raises(afl.InputError, match="two datasets"):
        afl.data.read(tmp_path)


def write_leaf(folder, x, y):
    for split in ("train", "test"):
        (folder / split).mkdir()
        users = {name: {"x": x, "y": y} for name in ("ann", "bob")}
        (folder / split / "all.json").write_text(
            json.dumps({"users": list(users), "user_data": users})
        )
    return folder


@pytest.mark.parametrize("extra", [[], ["training"]])
def test_sent140(extra, tmp_path):
    tweets = [["14", "Mon Apr 06", "NO_QUERY", "ann", text, *extra] for text in ("so sad", "joy!")]
    dataset = afl.data.read(write_leaf(tmp_path, tweets, [0, 1]))
    assert dataset.class_names == ["0", "1"] and dataset.client_names == ["ann", "bob"]
    assert bytes(dataset.train["x"][0].astype(np.uint8) - 1) == b"so sad"
    assert dataset.test_clients.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("x", "y", "name"),
    [(["000001.jpg"], [1], "CelebA"), ([[["<BOS>", "hi"]]], [{"target_tokens": []}], "Reddit")],
)
def test_other_sets_of_leaf_are_refused_by_name(x, y, name, tmp_path):
    with pytest.raises(afl.InputError, match=name):
        afl.data.read(write_leaf(tmp_path, x, y))


@pytest.mark.parametrize("name", ["emnist_all.sqlite", "cifar100.sqlite.lzma"])
def test_sqlite_is_refused_by_name(name, tmp_path):
    (tmp_path / name).write_bytes(b"SQLite format 3\0")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(afl.InputError, match="SQLite files are not read"):
            afl.data.read(path)
