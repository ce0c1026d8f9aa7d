"""Folders of images, and arrays that stay on disk."""

import io
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_same_bits, assert_same_run, blobs, small_config
from PIL import Image

import afl_sim as afl
from afl_sim.data import cache, images, mapped
from afl_sim.experiment.settings import datasets
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.storage.description import digest_data

COLOUR = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def fill(folder, places, each=2):
    """Every image has a grey of its own, which is returned with its place."""
    greys = dict(enumerate(place for place in places for _ in range(each)))
    for grey, place in greys.items():
        save(folder / place / f"{grey}.png", np.full((2, 2), grey, np.uint8))
    return greys


def read_one(tmp_path, name, image, image_size=None, **options):
    for place in ("train/a", "train/b", "test/a"):
        save(tmp_path / place / name, image, **options)
    return afl.data.read(tmp_path, image_size=image_size).test["x"][0]


@pytest.fixture
def all_mapped(monkeypatch):
    monkeypatch.setattr(mapped, "MAX_LOADED_BYTES", 0)
    monkeypatch.setattr(cache, "MIN_BYTES", 0)


def palette():
    image = Image.fromarray(np.uint8([[0, 1]]))
    image.putpalette([9, 8, 7, 1, 2, 3])
    return image


def turned():
    (exif := Image.Exif())[274] = 6
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("x.PNG", COLOUR, {}, COLOUR),
        ("x.bmp", COLOUR, {}, COLOUR),
        ("x.webp", COLOUR, {"lossless": True}, COLOUR),
        ("x.JPEG", np.full((4, 6), 80, np.uint8), {}, np.full((4, 6, 1), 80)),
        ("x.gif", palette(), {}, [[[9, 8, 7], [1, 2, 3]]]),
        ("x.png", palette(), {"transparency": b"\x10\x20"}, [[[9, 8, 7], [1, 2, 3]]]),
        ("x.png", np.dstack([COLOUR, GREY]), {}, COLOUR),
        ("x.png", GREY.astype(np.uint16) * 257, {}, GREY[..., None]),
        ("x.tif", GREY.astype(np.uint16) * 257, {}, GREY[..., None]),
        ("x.png", COLOUR, turned(), np.rot90(COLOUR, -1)),
        ("x.tiff", COLOUR, turned(), np.rot90(COLOUR, -1)),
    ],
)
def test_formats_give_upright_bytes(tmp_path, name, image, options, expected):
    x = read_one(tmp_path, name, image, **options)
    assert x.dtype == np.uint8
    np.testing.assert_array_equal(x, expected)


def test_image_size_scales_the_shorter_side_and_crops_the_centre(tmp_path):
    np.testing.assert_array_equal(read_one(tmp_path, "x.png", COLOUR, 4), COLOUR[:, 1:5])
    ramp = np.tile(np.arange(0, 240, 10, dtype=np.uint8), (8, 1))
    halved = ramp[::2].reshape(4, 12, 2).mean(axis=2)  # any symmetric filter keeps a ramp
    np.testing.assert_allclose(read_one(tmp_path, "x.png", ramp, 4)[..., 0], halved[:, 4:8])


@pytest.mark.parametrize(
    ("pattern", "held"),
    [
        ("{label}", None),
        ("around/{label}", None),
        ("{client}/{label}", None),
        ("{split}/{label}", "Test"),
        ("seg_{split}/{label}", "valid"),
        ("{client}/{split}/{label}", "val"),
        ("around/{split}/{client}/{label}", "testing"),
    ],
)
def test_layouts(tmp_path, pattern, held):
    roles = {
        pattern.format(client=client, split=split, label=label): (client, split, label)
        for client in ("10", "9")
        for split in ("TRAIN", held)
        for label in ("train", "bus")
    }
    greys, dataset = fill(tmp_path, roles, 5), afl.data.read(tmp_path, keep_classes=False)
    assert dataset.class_names == ["bus", "train"]
    assert dataset.client_names == (["9", "10"] if "client" in pattern else None)
    assert len(dataset.test["y"]) == len(greys) // (2 if held else 5)
    assert sorted([*dataset.train["x"][:, 0, 0, 0], *dataset.test["x"][:, 0, 0, 0]]) == list(greys)
    for examples, clients, split in (
        (dataset.train, dataset.clients, "TRAIN"),
        (dataset.test, dataset.test_clients, held),
    ):
        owners, splits, labels = zip(*(roles[greys[x[0, 0, 0]]] for x in examples["x"]))  # noqa: B905
        assert labels == tuple(dataset.class_names[y] for y in examples["y"])
        assert not held or set(splits) == {split}
        assert clients is None or owners == tuple(dataset.client_names[k] for k in clients)


def test_the_seed_draws_the_split_also_within_a_sweep(tmp_path):
    fill(tmp_path / "images", "ab", 20)
    reuse, tested = Reuse(), []
    for seed in (0, 1, 0):
        config = small_config(tmp_path, seed=seed, data__path=tmp_path / "images")
        config.data.test_fraction = 0.25
        tested.append(datasets.load(config, datasets.Notes(), reuse).test["x"].tobytes())
    assert tested[0] == tested[2] != tested[1]
    assert len(tested[0]) == 10 * 4


def test_strays_are_left_out_with_a_note(tmp_path):
    fill(tmp_path, ["train/a", "train/b", "val/a"])
    clean = afl.data.read(tmp_path)
    strays = ".DS_Store README labels.csv train/a/Thumbs.db train/a/._0.png __MACOSX/a/0.png"
    for name in (*strays.split(), "train/b/.ipynb_checkpoints/0.png", "cover.png", "test/1.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("a,b")
    dataset = afl.data.read(tmp_path)
    assert_same_bits((dataset.train, dataset.test), (clean.train, clean.test))
    assert all(words in " ".join(dataset.notes) for words in ("labels.csv", "3 more", "test/1.png"))


def test_a_table_with_a_folder_of_plots_stays_a_table(tmp_path):
    fill(tmp_path, ["plots"], 3)
    pd.DataFrame({"a": np.sin(range(10)), "label": [0, 1] * 5}).to_csv(tmp_path / "rows.csv")
    assert afl.data.read(tmp_path).feature_names == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train/b/x.png", GREY, r"x.png: has 6x4 pixels, but .* has 2x2. .* data.image_size"),
        ("train/b/x.jpg", b"", "x.jpg: cannot be read as an image: it is damaged"),
        ("train/b/x.pgm", b"P5 2 2 255 a", "x.pgm: cannot be read as an image"),
        ("train/b/x.tif", np.float32(GREY), "x.tif: .* 8 or 16 bits"),
        ("train/b/old/x.png", GREY, "old: its images do not lie as the others do"),
        ("other/b/x.png", GREY, "b: its images do not lie as the others do"),
        ("test/A/x.png", GREY, "differ only in letter case"),
    ],
)
def test_faults_take_one_line(tmp_path, name, content, message):
    fill(tmp_path, ["train/a", "train/b"])
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        save(tmp_path / name, content)
    with pytest.raises(afl.InputError, match=message) as caught:
        afl.data.read(tmp_path)
    assert "\n" not in str(caught.value)


def test_parquet_takes_image_size_or_a_function(tmp_path):
    def png(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "png")
        return buffer.getvalue()

    rows = {"image": [png(GREY), png(COLOUR[:, :4])], "label": [0, 0], "split": ["train", "test"]}
    pd.DataFrame(rows).to_parquet(path := tmp_path / "images.parquet")
    with pytest.raises(afl.InputError, match=r"data\.image_size"):
        afl.data.read(path)
    dataset = afl.data.read(path, prepare_image=lambda image: np.asarray(image)[:2, :3])
    np.testing.assert_array_equal(dataset.train["x"][0], np.dstack([GREY[:2, :3]] * 3))
    small_config(tmp_path)
    with pytest.raises(afl.InputError, match="image_size is set, but"):
        afl.data.read(tmp_path / "blobs.npz", image_size=4)


def test_images_are_decoded_once_into_a_private_file(tmp_path, all_mapped, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fill(folder := tmp_path / "images", "ab", 5)
    afl.data.read(folder)
    with monkeypatch.context() as patch:
        patch.delattr(images, "_opened")
        patch.delattr(mapped, "_scan")
        assert isinstance(afl.data.read(folder, seed=1).train["x"], mapped.Mapped)
    save(folder / "a/0.png", np.full((2, 2), 99, np.uint8))
    dataset = afl.data.read(folder)
    assert max(split["x"][:].max() for split in (dataset.train, dataset.test)) == 99
    (file,) = (tmp_path / "cache").rglob("*.npy")
    assert not any(path.stat().st_mode & 0o077 for path in (file, file.parent))


def write_arrays(folder, arrays):
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / name, array)
    return folder


@pytest.mark.slow
def test_mapped_arrays_train_as_those_in_memory(tmp_path, all_mapped):
    arrays = blobs(shape=(12,)) | {"client": np.arange(120) % 5, "client_test": np.arange(30) % 5}
    arrays["x_train"] = arrays["x_train"].astype(">f8")
    np.savez(tmp_path / "blobs.npz", **arrays)
    config = small_config(tmp_path, execution__compiled=False, eval_train=True)
    config.data.validation_fraction, config.data.server_examples = 0.2, 4
    config.data.example_shape, config.data.channel_axis = (2, 6), 1
    afl.run_experiment(config, tmp_path / "loaded")
    config.data.path, config.execution.compiled = write_arrays(tmp_path / "npy", arrays), None
    afl.run_experiment(config, tmp_path / "mapped")
    assert_same_run(tmp_path / "loaded", tmp_path / "mapped")
    config.execution.batched = True
    batched = afl.run_experiment(config, tmp_path / "batched")
    assert "batches of" in (tmp_path / "batched/log.txt").read_text()
    assert_close(batched.params, afl.load_run(tmp_path / "loaded").params)
    config = small_config(tmp_path, data__path=tmp_path / "npy", execution__compiled=True)
    with pytest.raises(afl.InputError, match="compiled would put all examples on the device"):
        afl.build(config)


def test_a_start_copies_no_mapped_array(tmp_path, all_mapped, monkeypatch):
    monkeypatch.setattr(mapped, "_VALUES_AT_ONCE", 2**14)
    monkeypatch.setattr(mapped, "_SAMPLED_EXAMPLES", 20)
    arrays = blobs(1000, (3, 32, 32))
    config = small_config(tmp_path, data__path=write_arrays(tmp_path / "npy", arrays))
    config.data.validation_fraction, config.data.channel_axis = 0.5, 1
    tracemalloc.start()
    dataset = datasets.load(config, notes := datasets.Notes(), Reuse())
    digest_data(datasets.deal_out(config, dataset, np.zeros(3, bool), notes, Reuse())[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < arrays["x_train"].nbytes / 4


def test_any_change_to_a_mapped_file_is_noticed(tmp_path, all_mapped):
    def digest(folder):
        dataset = afl.data.read(folder)
        return digest_data(afl.Data(dataset.train, dataset.test, np.zeros(120, int)))

    before = digest(folder := write_arrays(tmp_path / "npy", arrays := blobs()))
    assert digest(shutil.copytree(folder, tmp_path / "copy")) == before
    arrays["x_train"][77, 2] += 1
    assert digest(write_arrays(folder, arrays)) != before
    arrays["x_train"][77, 2] = np.nan
    with pytest.raises(afl.InputError, match=r"x_train.npy: has a NaN.* in example 77"):
        digest(write_arrays(folder, arrays))
    np.save(folder / "x_train.npy", np.array([{}]))
    with pytest.raises(afl.InputError, match=r"x_train\.npy: cannot be read"):
        digest(folder)


def test_a_misspelt_test_folder_is_refused(tmp_path):
    for place in ("train/cat", "train/dog", "test/cat", "test/dogs"):
        (tmp_path / place).mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / place / "1.png")
    with pytest.raises(afl.InputError, match="no training example has: 'dogs'"):
        afl.data.read(tmp_path)
