"""Users' files: each gives the clean file's result, or a message with the cause."""

import gzip
import struct

import numpy as np
import pytest
from helpers import (
    assert_same_bits,
    assert_same_run,
    blobs,
    refused,
    rows,
    small_config,
    small_flags,
    succeeds,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import afl_sim as afl
from afl_sim.data.idx_files import IDX_FILES
from afl_sim.timing import devices, traces

TABLE = [
    ["x2", "x10", "label", "client", "split"],
    ["1.5", "-2", "dog", "Zoë", "train"],
    ["0.25", "3e2", "Ant", "a, b", "train"],
    ["7", "0", "dog", "Zoë", "train"],
    ["-1", "4", "cat", "", "test"],
]


def text(table, separator=",", newline="\n"):
    quoted = [[f'"{cell}"' if separator in cell else cell for cell in row] for row in table]
    return "".join(separator.join(row) + newline for row in quoted)


def read(tmp_path, content, **options):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return afl.data.read(tmp_path / "t.csv", unseen_classes=True, **options)


def assert_is_the_table(dataset):
    assert dataset.train["x"].tolist() == [[1.5, -2], [0.25, 300], [7, 0]]
    assert [dataset.class_names[y] for y in dataset.train["y"]] == ["dog", "Ant", "dog"]
    assert [dataset.client_names[c] for c in dataset.clients] == ["Zoë", "a, b", "Zoë"]
    assert (dataset.test["x"].tolist(), dataset.test["y"].tolist()) == ([[-1, 4]], [1])


@given(
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from([str, str.upper, str.title, " {} ".format]),
    st.permutations(range(5)),
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from([[], [""] * 5])), max_size=3),
)
def test_a_csv_as_people_save_it(tmp_path_factory, separator, newline, mark, style, order, gaps):
    table = [[row[i] for i in order] for row in [list(map(style, TABLE[0])), *TABLE[1:]]]
    for place, empty in gaps:
        table.insert(place, empty)
    assert_is_the_table(
        read(tmp_path_factory.mktemp("csv"), mark + text(table, separator, newline))
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.25", '"0,25"', "row 3, column 'x2': '0,25' has a comma"),
        ("0.25", "0,25", "row 3: has a value in column 6"),
        ("0.25", "", "row 3, column 'x2': the cell is a missing value"),
        ("0.25", "n/a", "row 3, column 'x2': the cell is a missing value"),
        ("0.25", "nan", "row 3, column 'x2': the cell is a missing value"),
        ("0.25", "1e99", "huge value"),
        ("0,dog", "0,Dog", "row 4, column 'label': 'Dog' differs from 'dog' only in letter case"),
        ("test", "later", "row 5, column 'split': 'later' must be one of train, "),
        ("x10", "Label", "more than one column is named 'label'"),
        ("x10", "", "column 2, which has no name"),
        ("label", "class", "no column 'label'"),
    ],
)
def test_a_faulty_csv_is_explained(old, new, message, tmp_path):
    with pytest.raises(afl.InputError, match=rf"t\.csv.*{message}"):
        read(tmp_path, text(TABLE).replace(old, new))


def test_column_names_and_a_seeded_split(tmp_path):
    lines = ["Kind,Site,v"] + [f"{i % 3 * 10 - 10},{min(i, 11)},{i}" for i in range(50)]
    options = {"label_column": "kind", "client_column": "SITE"}
    first, again, other = (read(tmp_path, "\n".join(lines), seed=s, **options) for s in (0, 0, 1))
    assert first.class_names == ["-10", "0", "10"]
    assert first.client_names == [str(i) for i in range(12)]  # none lost to the test set
    assert sorted([*first.train["x"][:, 0], *first.test["x"][:, 0]]) == list(range(50))
    assert first.test["x"].tolist() == again.test["x"].tolist() != other.test["x"].tolist()
    with pytest.raises(afl.InputError, match="no column 'sight'"):
        read(tmp_path, "\n".join(lines), label_column="kind", client_column="sight")
    with pytest.raises(afl.InputError, match="row 52, column 'kind': 'NA'"):
        read(tmp_path, "\n".join([*lines, "NA,1,1"]), **options)


def test_labels_with_a_decimal_comma_are_not_classes(tmp_path):
    dataset = read(tmp_path, "a;label\n1;7,5\n2;3,25\n3;1,5\n")
    assert dataset.class_names is None
    assert sorted([*dataset.train["y"], *dataset.test["y"]]) == [1.5, 3.25, 7.5]


def test_tables_name_clients_as_the_data_does(tmp_path):
    read(tmp_path, text(TABLE))
    (tmp_path / "speed.csv").write_text("Latency;Client\n3;Zoë\n2;a, b\n", encoding="utf-8")
    (tmp_path / "on.csv").write_text('client,start,end\nZoë,0,inf\n"a, b",5,8\n', encoding="utf-8")
    config = small_config(tmp_path, schedule__latency="constant", data__unseen_classes=True)
    config.data.path, config.schedule.windows = tmp_path / "t.csv", tmp_path / "on.csv"
    config.schedule.mean_latencies = tmp_path / "speed.csv"
    schedule = afl.build(config).schedule
    assert [schedule.event(i)[:2] for i in range(4)] == [(3, 0), (6, 0), (7, 1), (9, 0)]
    afl.timing.export(schedule, tmp_path / "out.csv", 1)
    assert '7.0,"a, b",0,arrived' in (tmp_path / "out.csv").read_text(encoding="utf-8")


def arrivals(path):
    return afl.timing.replay(path, 3, 2)


def sync_arrivals(path):
    return afl.timing.replay(path, 3, 2, mode="sync")


def latencies(path):
    return traces.read_values(path, "latency", "01", zero=False)


def windows(path):
    return devices.read_windows(path, "01")


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (arrivals, "time,client 2,0 1,1", "row 3, column 'time': '1' is earlier"),
        (arrivals, "time,client 1,0 2,3", "row 3, column 'client': '3' is not one of the 3"),
        (arrivals, "time,client -1,0", "row 2, column 'time': '-1' is negative"),
        (arrivals, "time;client 1,500;0", "has a comma"),
        (arrivals, "1,0 2,1", "no column 'time'"),
        (arrivals, "time,client", "at least one row"),
        (arrivals, "time,client,start_version 1,0,1", "server is at version 0"),
        (arrivals, "time,client,start_version 1,0,0 2,1,0 3,1,1 4,1,0", "older than version 1"),
        (sync_arrivals, "time,client 1,0 2,0", "row 3, column 'client': '0' comes twice"),
        (latencies, "client,latency 0,1", "no row for client '1'"),
        (latencies, "client,latency 0,1 1,0", "row 3, column 'latency': '0' must be above 0"),
        (latencies, "client,latency 0,1 1,2 0,3", "row 4, column 'client': '0' already has"),
        (windows, "client,start,end 0,2,1", "row 2, column 'end': '1' is before"),
        (windows, "client,start,end 0,0,1", "no row for client '1'"),
    ],
)
def test_a_faulty_trace_is_explained(reader, content, message, tmp_path):
    (tmp_path / "t.csv").write_text(content.replace(" ", "\n"))
    with pytest.raises(afl.InputError, match=rf"t\.csv.*{message}"):
        reader(tmp_path / "t.csv")


def test_a_plain_trace_breaks_ties_by_id_and_takes_the_reply_option(tmp_path):
    (tmp_path / "t.csv").write_text("time,client\n1,2\n1,0\n2,2.0\n2,1\n")

    def starts(**options):
        schedule = afl.timing.replay(tmp_path / "t.csv", 3, 2, **options)
        return [(event.client, event.start_version) for event in schedule]

    assert starts() == [(0, 0), (2, 0), (1, 0), (2, 0)]
    assert starts(reply="after") == [(0, 0), (2, 0), (1, 0), (2, 1)]
    assert starts(mode="sync") == [(0, 0), (2, 0), (1, 1), (2, 1)]


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_an_exported_schedule_replays_to_the_same_bytes(mode, tmp_path):
    flags = [*small_flags(tmp_path), f"--config.schedule.mode={mode}"]
    lossy, trace = "--config.schedule.dropout=0.3", tmp_path / "jobs.csv"
    succeeds(*flags, lossy, f"--workdir={tmp_path}/a")
    succeeds(*flags, lossy, "--dry_run", f"--export={trace}")
    succeeds(*flags, f"--config.schedule.arrivals={trace}", f"--workdir={tmp_path}/b")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    limits = (
        "--config.stop.rounds=1000000000",
        f"--config.stop.time={rows(tmp_path / 'a')[-1]['time']}",
    )
    succeeds(*flags, lossy, *limits, "--dry_run", f"--export={tmp_path}/by_time.csv")
    assert (tmp_path / "by_time.csv").read_bytes() == trace.read_bytes()
    assert "exists already" in refused(*flags, "--dry_run", f"--export={trace}")


IMAGES = [np.arange(24).reshape(3, 2, 4), np.array([0, 2, 1]), np.ones((1, 2, 4)), np.array([1])]


def write_idx(folder, arrays=IMAGES, suffix=""):
    folder.mkdir(exist_ok=True)
    for name, array in zip(IDX_FILES, arrays, strict=True):
        header = struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape)
        content = header + np.uint8(array).tobytes()
        (folder / f"{name}{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    return folder


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files(suffix, tmp_path):
    dataset = afl.data.read(write_idx(tmp_path, suffix=suffix))
    assert_same_bits(dataset.train, {"x": IMAGES[0][..., None], "y": IMAGES[1]})
    assert_same_bits(dataset.test, {"x": IMAGES[2][..., None], "y": IMAGES[3]})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "length does not fit"),
        (lambda content: content + b"0", "length does not fit"),
        (lambda content: b"<html>" + content, "does not start with"),
        (lambda content: content[:4] + b"\x7f" * 12, "but this machine has"),
    ],
)
def test_damaged_idx_files_are_refused(damage, message, tmp_path):
    file = write_idx(tmp_path / "idx") / IDX_FILES[0]
    file.write_bytes(damage(file.read_bytes()))
    error = refused(f"--config.data.path={file.parent}", f"--workdir={tmp_path}/run")
    assert str(file) in error and message in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "no array 'y_test'"),
        ({"y_train": np.zeros(5, int)}, "y_train is (5,)"),
        ({"x_test": np.zeros((30, 5))}, "but a test example"),
        ({"x_test": np.zeros((30, 4), np.uint8)}, "but x_test is uint8"),
        ({"x_train": np.where(np.arange(120)[:, None] == 7, np.nan, np.ones(4))}, "example 7"),
        ({"x_train": np.array([{}] * 120)}, "plain arrays"),  # which only pickle could load
        ({"client": np.zeros(3)}, "client must name one"),
        ({"y_train": np.full(120, 0.5)}, "needs one class for each example"),
    ],
)
def test_a_faulty_npz_is_refused(changes, message, tmp_path):
    np.savez(tmp_path / "d.npz", **{k: v for k, v in (blobs() | changes).items() if v is not None})
    assert message in refused(f"--config.data.path={tmp_path}/d.npz", f"--workdir={tmp_path}/run")
    assert not (tmp_path / "run").exists()


@settings(max_examples=300)
@given(st.sampled_from(["npz", "idx"]), st.floats(0, 1), st.sampled_from([None, *range(8)]))
def test_a_damaged_archive_is_never_misread(tmp_path_factory, kind, place, bit):
    path = tmp_path_factory.mktemp("damaged")
    if kind == "npz":
        np.savez(path := (file := path / "d.npz"), **blobs(12))
    else:
        file = write_idx(path, suffix=".gz") / f"{IDX_FILES[0]}.gz"
    expected, content = afl.data.read(path), bytearray(file.read_bytes())
    index = int(place * (len(content) - 1))
    content[index:] = b"" if bit is None else [content[index] ^ 1 << bit, *content[index + 1 :]]
    file.write_bytes(content)
    try:
        found = afl.data.read(path)
    except afl.InputError as error:
        assert str(path) in str(error)
    else:
        assert_same_bits((found.train, found.test), (expected.train, expected.test))


@settings(max_examples=400)
@given(
    st.sampled_from([afl.data.read, arrivals, sync_arrivals, latencies, windows]),
    st.sampled_from(
        ["x,label,client", "time,client,start_version", "client,latency,start,end", ""]
    ),
    st.lists(st.sampled_from([*'0112,,,,;\n\n\n".-e\t\0é', "inf", "1e308"]), max_size=30),
)
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, reader, header, pieces):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(f"{header}\n{''.join(pieces)}", encoding="utf-8")
    try:
        assert reader(path) is not None
    except afl.InputError as error:
        assert str(path) in str(error)
