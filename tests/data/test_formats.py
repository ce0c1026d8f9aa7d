"""Data and configs as other tools store them."""

import io
import json

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import rows, succeeds
from PIL import Image

import afl_sim as afl
from afl_sim.data import cache

RNG = np.random.default_rng(0)
SPLITS = {
    split: pd.DataFrame(
        {
            "x": list(RNG.integers(256, size=(count, 2, 3), dtype=np.uint8)),
            "label": RNG.choice([1, 2, 5], count),
            "client": RNG.choice(["10", "2", "33"], count),
        }
    )
    for split, count in (("train", 30), ("test", 12))
}
SPLITS["test"] = SPLITS["test"].sort_values("client", kind="stable")


def flat(frame):
    pixels = pd.DataFrame(np.stack(frame.x).reshape(-1, 6), frame.index).add_prefix("p")
    return pd.concat([pixels, frame.drop(columns="x")], axis=1)


def png(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "png")
    return {"bytes": buffer.getvalue(), "path": None}


def write(kind, folder, splits=SPLITS):
    folder.mkdir()
    for split, frame in splits.items():
        by_client = dict(list(frame.groupby("client")))
        if kind in ("leaf", "csvs", "npzs"):
            (folder / split).mkdir()
        if kind == "leaf":
            for client, held in by_client.items():
                images = [x.ravel().tolist() for x in held.x]
                data = {"x": images, "y": list(map(float, held.label))}
                content = {
                    "users": [client],
                    "num_samples": [len(held)],
                    "user_data": {client: data},
                }
                (folder / split / f"part_{client}.json").write_text(json.dumps(content))
        elif kind == "hdf5":
            with h5py.File(folder / f"fed_emnist_{split}.h5", "w") as file:
                for client, held in by_client.items():
                    file[f"examples/{client}/pixels"] = np.float32(np.stack(held.x))
                    file[f"examples/{client}/label"] = held.label
                    file[f"examples/{client}/coarse_label"] = held.label % 2
        elif kind == "images":
            images = frame.assign(x=frame.x.map(png), hsf_id=7)
            images.to_parquet(folder / f"{split}-00000-of-00001.parquet")
        elif kind == "lists":
            frame.assign(x=frame.x.map(np.ndarray.tolist)).to_parquet(folder / f"{split}.parquet")
        elif kind == "parquet":
            flat(frame).to_parquet(folder / f"{split}.parquet")
        for client, held in by_client.items():
            if kind == "csvs":
                separator = ";" if client == "2" else ","
                flat(held).drop(columns="client").to_csv(
                    folder / split / f"{client}.csv", sep=separator
                )
            elif kind == "npzs":
                np.savez(folder / split / client, x=np.stack(held.x), y=held.label)
    return folder


def run(path, folder):
    flags = "--config.stop.rounds=2", "--config.client.steps=2", "--config.plots=false"
    shape = "--config.data.example_shape=(6,)"
    succeeds(
        f"--config.data.path={path}",
        shape,
        *flags,
        "--config.eval_per_client",
        f"--workdir={folder}",
    )
    return rows(folder)


@pytest.fixture(scope="module")
def of_one_csv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("csv")
    joined = pd.concat(flat(frame).assign(split=split) for split, frame in SPLITS.items())
    joined.to_csv(folder / "all.csv", index=False)
    return afl.data.read(folder / "all.csv"), run(folder / "all.csv", folder / "run")


@pytest.mark.parametrize("kind", ["leaf", "hdf5", "images", "lists", "parquet", "csvs", "npzs"])
def test_every_format_gives_the_examples_and_the_result_of_a_csv(
    kind, of_one_csv, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    (expected, result), folder = of_one_csv, write(kind, tmp_path / "data")
    for dataset in (afl.data.read(folder), afl.data.read(folder)):
        assert (dataset.client_names, dataset.class_names) == (["2", "10", "33"], ["1", "2", "5"])
        for client, key in np.ndindex(3, 2):
            first, second = (
                found.train["xy"[key]][found.clients == client] for found in (dataset, expected)
            )
            np.testing.assert_array_equal(first.reshape(second.shape), second)
    if kind in ("leaf", "hdf5", "images", "csvs"):
        assert run(folder, tmp_path / "run") == [pytest.approx(row, rel=1e-12) for row in result]


def test_the_cache_is_used_until_a_file_changes_or_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (file := tmp_path / "file").write_text("one")
    calls = []

    def read():
        return cache.cached(
            [file], 0, lambda: calls.append(1) or {"a": np.array([file.read_text()], object)}
        )

    assert read()["a"] == read()["a"] == "one" and len(calls) == 1
    file.write_text("other")
    assert read()["a"] == "other"
    (entry,) = tmp_path.glob("afl_sim/data/*")
    entry.write_bytes(entry.read_bytes()[:99])
    assert read()["a"] == "other" and len(calls) == 3


def test_texts_come_from_leaf_and_hdf5(tmp_path):
    for split in SPLITS:
        (folder := tmp_path / "leaf" / split).mkdir(parents=True)
        data = {"user_data": {"king": {"x": ["to b", "o be"], "y": ["e", " "]}}}
        (folder / "all.json").write_text(json.dumps(data))
        with h5py.File(tmp_path / f"shakespeare_{split}.h5", "w") as file:
            file["examples/king/snippets"] = ["to be", "bé"]
    leaf, snippets = afl.data.read(tmp_path / "leaf"), afl.data.read(tmp_path, sequence_length=4)
    assert leaf.train["x"].tolist() == [[4, 3, 0, 1], [3, 0, 1, 2]] and leaf.vocabulary == list(
        " beot"
    )
    assert leaf.train["y"].tolist() == [[-100] * 3 + [2], [-100] * 3 + [0]]
    assert snippets.train["y"].tolist() == [[3, 0, 1, 2], [5, -100, -100, -100]]


def test_one_coloured_image_makes_all_coloured(tmp_path):
    images = [np.full((2, 2), 9, np.uint8), np.full((2, 2, 3), [1, 2, 3], np.uint8)]
    table = pd.DataFrame({"image": map(png, images), "label": [0, 0], "split": ["train", "test"]})
    table.to_parquet(tmp_path / "t.parquet")
    dataset = afl.data.read(tmp_path / "t.parquet")
    assert (dataset.train["x"][0, 0, 0].tolist(), dataset.test["x"][0, 0, 0].tolist()) == (
        [9] * 3,
        [1, 2, 3],
    )


def overwrite(name, content):
    return lambda folder: (folder / name).write_text(content)


def ragged(folder):
    frame = SPLITS["test"].assign(x=[png(np.zeros((1 + i // 3, 2), np.uint8)) for i in range(12)])
    frame.to_parquet(folder / "test-00000-of-00001.parquet")


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        (
            "leaf",
            overwrite("train/part_2.json", '{"users": ['),
            r"part_2\.json: cannot be read as LEAF",
        ),
        (
            "leaf",
            overwrite("test/a.json", '{"user_data": {"u": {"x": [[1]], "y": []}}}'),
            "1 x, but 0 y",
        ),
        (
            "leaf",
            overwrite("test/z.json", '{"user_data": {"u": {"x": [[1]], "y": [1]}}}'),
            r"shape \(1,\)",
        ),
        ("leaf", overwrite("train/notes.csv", ""), "needs files of one format"),
        ("hdf5", overwrite("fed_emnist_test.h5", "no"), r"test\.h5: cannot be read as TensorFlow"),
        ("hdf5", lambda folder: (folder / "fed_emnist_test.h5").unlink(), "has no test files"),
        ("images", ragged, r"row 4, column 'x': .* its shape is \(2, 2, 1\)"),
        ("images", overwrite("extra.parquet", ""), "for neither train nor test"),
        ("csvs", overwrite("train/2.csv", "label,p0\n1,2"), "Only one of .* has the column"),
        (
            "csvs",
            overwrite("test/2.csv", ",label,p0,p1,p2,p3,p4,p5\n0,1,1,2,x,4,5,6"),
            r"2\.csv, row 2, column 'p2': 'x'",
        ),
        (
            "npzs",
            lambda folder: np.savez(folder / "train/2", data={"x": 1}),
            "holds a pickle.* convert",
        ),
    ],
)
def test_a_fault_is_named(kind, damage, message, tmp_path):
    damage(folder := write(kind, tmp_path / "data"))
    with pytest.raises(afl.InputError, match=message):
        afl.data.read(folder)


def write_files(folder, **contents):
    for name, content in contents.items():
        (folder / f"{name}.csv").write_text(content.replace(" ", "\n"))
    return folder


def test_names_give_the_split_and_a_column_gives_the_clients(tmp_path):
    write_files(
        tmp_path, a_train="v,label 1,0 2,1", latest_TRAIN="v,label 3,0", a_test="v,label 9,1"
    )
    dataset = afl.data.read(tmp_path)
    assert (dataset.client_names, dataset.test["x"].tolist()) == (["a", "latest"], [[9]])
    write_files(
        tmp_path, **dict.fromkeys(["a_train", "latest_TRAIN", "a_test"], "v,label,site 1,0,p 2,1,q")
    )
    assert afl.data.read(tmp_path, client_column="site").client_names == ["p", "q"]


def test_a_decimal_comma_in_one_file_holds_for_all(tmp_path):
    write_files(tmp_path, a="v;label;split 0,5;0;train 1,5;1;test", b="v;label;split 1.100;1;train")
    assert afl.data.read(tmp_path).train["x"].tolist() == [[0.5], [1100]]


def test_a_clients_file_may_hold_nothing_but_long_texts(tmp_path):
    write_files(tmp_path, a=f"Text {'ab' * 80_000} ba", b="text abba baab")
    dataset = afl.data.read(tmp_path, text_column="text")
    scored = sum((split["y"] >= 0).sum() for split in (dataset.train, dataset.test))
    assert scored == 159_999 + 1 + 6


def test_parquet_files_may_be_clients_or_shards_with_columns_that_are_left_out(tmp_path):
    table = pd.DataFrame({"v": [1, 2, 3], "label": [0, 1, 0], "tags": [[1], [], [2, 3]]})
    for names, clients in (("ab", ["a", "b"]), (["train-0-of-2", "train-1-of-2"], None)):
        (folder := tmp_path / names[0]).mkdir()
        for name in names:
            table.to_parquet(folder / f"{name}.parquet")
        assert afl.data.read(folder, ignore_columns="tags").client_names == clients


def test_links_to_the_same_files_have_their_own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    for client in range(3):
        np.savez(tmp_path / str(client), x=np.ones((1, 2)), y=[client])
    for count in (2, 1):
        for client in range(3):
            folder = tmp_path / f"fold {count}" / ("test" if client < count else "train")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{client}.npz").symlink_to(tmp_path / f"{client}.npz")
        assert len(afl.data.read(folder.parent).test["y"]) == count
