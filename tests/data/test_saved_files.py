"""Workbooks, JSON and Parquet as their programs write them."""

import datetime
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import small_flags, succeeds

import afl_sim as afl

HEADER = ["Site", "Dose", "Label", "Split"]
ROWS = [[f"s{i // 4}", i + 0.5, "ab"[i % 2], "test" if i % 4 == 3 else "train"] for i in range(8)]
ROWS[0][2] = "b"
TABLE = pd.DataFrame(ROWS, columns=HEADER)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def read(tmp_path, book, **options):
    book.save(tmp_path / "t.xlsx")
    return afl.data.read(tmp_path / "t.xlsx", client_column="site", **options)


def assert_is_the_table(found):
    assert found.train["x"].ravel().tolist() == [0.5, 1.5, 2.5, 4.5, 5.5, 6.5]
    assert found.client_names == ["s0", "s1"] and found.clients.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    "first",
    [
        [["Fill in the next sheet, please."]],
        [["Column", "Meaning"], *([k, "?"] for k in HEADER)],
        [],
    ],
)
def test_the_visible_sheet_with_the_label_is_read(first, tmp_path):
    book = workbook(About=first, Old=[HEADER, *ROWS[:4]], Data=[HEADER, *ROWS])
    with pytest.raises(afl.InputError, match="sheet must choose among 'Old' and 'Data'"):
        read(tmp_path, book)
    for sheet in ("data", 3):
        assert_is_the_table(read(tmp_path, book, sheet=sheet))
    book["Old"].sheet_state = "hidden"
    assert_is_the_table(read(tmp_path, book))
    with pytest.raises(afl.InputError, match="has About, Old, Data"):
        read(tmp_path, book, sheet="Date")


@pytest.mark.parametrize("places", [("F3", "F4"), ("E2", "G12")])
def test_cells_beside_a_table_are_left_out_with_a_note(places, tmp_path):
    book = workbook(Data=[HEADER, *ROWS])
    for place in places:
        book["Data"][place] = "ask the lab"
    assert_is_the_table(found := read(tmp_path, book))
    assert any("were left out" in note and "unnamed column" in note for note in found.notes)


def test_merged_cells_hold_their_value_in_each_row(tmp_path):
    book = workbook(Data=[["Doses in May"], HEADER, *ROWS])
    for cells in ("A1:D1", "A3:A6", "A7:A10", "D3:D5"):
        book["Data"].merge_cells(cells)
    assert_is_the_table(read(tmp_path, book))


@pytest.mark.parametrize("orient", [None, "records", "split", "index", "table"])
def test_json_in_each_layout_of_pandas(orient, tmp_path):
    TABLE.to_json(tmp_path / "t.json", orient=orient, index=False if orient == "table" else None)
    assert_is_the_table(afl.data.read(tmp_path / "t.json", client_column="site"))


def test_json_may_have_a_null_where_other_rows_nest(tmp_path):
    rows = [
        row | {"lab": {"iron": i} if i else None} for i, row in enumerate(TABLE.to_dict("records"))
    ]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    found = afl.data.read(tmp_path / "t.json", client_column="site", missing="drop")
    assert found.feature_names == ["dose", "lab.iron"] and found.train["x"][0].tolist() == [1.5, 1]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_long_ids_beside_a_null_stay_apart(name, tmp_path):
    ids = [10**18 + 1] * 3 + [None] + [10**18 + 2] * 4
    table = TABLE.assign(Site=pd.Series(ids, dtype=object))
    if name == "t.parquet":
        table.to_parquet(tmp_path / name)
    else:
        (tmp_path / name).write_text("\n".join(map(json.dumps, table.to_dict("records"))))
    found = afl.data.read(tmp_path / name, client_column="site")
    assert found.client_names == ["1000000000000000001", "1000000000000000002"]


def test_durations_are_seconds(tmp_path):
    TABLE.assign(Dose=pd.to_timedelta(TABLE.Dose, "s")).to_parquet(tmp_path / "t.parquet")
    assert_is_the_table(afl.data.read(tmp_path / "t.parquet", client_column="site"))
    rows = [[site, datetime.timedelta(seconds=dose), *rest] for site, dose, *rest in ROWS]
    assert_is_the_table(read(tmp_path, workbook(Data=[HEADER, *rows])))


@pytest.mark.parametrize("second", ["Leak", "LEAK"])
def test_a_setting_covers_each_column_of_its_name(second, tmp_path):
    leaks = pd.DataFrame(np.ones((8, 2)), columns=["Leak", second])
    pd.concat([TABLE, leaks], axis=1).to_csv(path := tmp_path / "t.csv", index=False)
    assert_is_the_table(afl.data.read(path, client_column="site", ignore_columns="leak"))


@pytest.mark.parametrize("odd", ["s1\t", "s\t1", "s1\u200b", "\xa0s1"])
def test_a_stray_space_makes_no_new_site(odd, tmp_path):
    TABLE.assign(Site=TABLE.Site.mask(TABLE.index == 5, odd)).to_csv(
        tmp_path / "t.csv", index=False
    )
    assert_is_the_table(afl.data.read(tmp_path / "t.csv", client_column="site"))


def test_only_a_near_name_is_suggested_and_the_plan_counts_the_classes(tmp_path):
    TABLE.assign(age=1).to_csv(path := tmp_path / "t.csv", index=False)
    for typed, end in (("target", r"age'\.$"), ("lable", r"Did you mean 'label'\?")):
        with pytest.raises(afl.InputError, match=end):
            afl.data.read(path, label_column=typed)
    flags = f"--config.data.path={path}", "--config.data.client_column=site", "--dry_run"
    plan = succeeds(*small_flags(tmp_path)[2:], *flags, "--config.schedule.buffer_size=2")
    assert "classes    a (3), b (3)" in plan
