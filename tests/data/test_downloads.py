"""The real download and TFDS code, against a server on loopback."""

import dataclasses
import functools
import hashlib
import http.server
import importlib.util
import io
import pathlib
import shutil
import socket
import sys
import tarfile
import threading

import numpy as np
import pytest
from helpers import assert_same_bits, contents, free_port, refused
from test_files import write_idx

import afl_sim as afl
from afl_sim.data import downloads


class Handler(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        """Breaks off once for each file beside which there is a `.break`."""
        mark = pathlib.Path(f"{source.name}.break")
        output.write(source.read(10 if mark.exists() else -1))
        mark.unlink(missing_ok=True)

    def log_message(self, *args):
        pass


@pytest.fixture
def served(tmp_path):
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def redirect(monkeypatch, name, url, folder=None):
    source = dataclasses.replace(downloads.SOURCES[name], url=url)
    if folder:
        sums = {n: hashlib.sha256((folder / n).read_bytes()).hexdigest() for n in source.checksums}
        source = dataclasses.replace(source, checksums=sums)
    monkeypatch.setitem(downloads.SOURCES, name, source)


def publish(name, folder):
    """Writes a small set in the original's format, and returns its arrays."""
    shape = (32, 32, 3) if "cifar" in name else (28, 28, 1)
    x = np.random.default_rng(0).integers(256, size=(12, *shape), dtype=np.uint8)
    y = np.arange(12) % 4
    if "cifar" not in name:
        write_idx(folder, [x[:8, ..., 0], y[:8], x[8:, ..., 0], y[8:]], ".gz")
        return x, y
    labels = np.stack([y * 0 + 9, y] if name == "cifar100" else [y], axis=1)
    records = np.uint8(np.hstack([labels, x.transpose(0, 3, 1, 2).reshape(12, -1)]))
    members = {"data_batch_1.bin": records[:3], "test_batch.bin": records[8:], "readme": y}
    members |= {"data_batch_2.bin": records[3:8]}
    if name == "cifar100":
        members = {"train.bin": records[:8], "test.bin": records[8:]}
    with tarfile.open(folder / next(iter(downloads.SOURCES[name].checksums)), "w:gz") as archive:
        for member, content in members.items():
            info = tarfile.TarInfo(f"cifar/{member}")
            info.size = content.nbytes
            archive.addfile(info, io.BytesIO(content.tobytes()))
    return x, y


def pairs(x, y):
    return sorted((image.tobytes(), label) for image, label in zip(x, y, strict=True))


@pytest.mark.parametrize("name", downloads.SOURCES)
def test_downloads_prepares_and_caches_without_tensorflow(name, served, tmp_path, monkeypatch):
    folder, url = served
    x, y = publish(name, folder)
    redirect(monkeypatch, name, url, folder)
    dataset = afl.data.load(name, directory=tmp_path / "tfds")
    assert dataset.train["x"].shape == x[:8].shape
    assert pairs(**dataset.train) == pairs(x[:8], y[:8])
    assert pairs(**dataset.test) == pairs(x[8:], y[8:])
    assert "tensorflow" not in sys.modules
    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "tfds/afl_sim/downloads")
    config = afl.Config(num_clients=2)
    config.data.name, config.data.directory = name, str(tmp_path / "tfds")
    data = afl.build(config).data
    np.testing.assert_array_equal(data.train["x"], dataset.train["x"])
    assert (data.augment is afl.data.crop_flip) == ("cifar" in name)


def prepare_with_tfds(folder, x, y):
    """As a stock builder would, with eight examples for training."""
    import tensorflow_datasets as tfds

    class Images(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            image = tfds.features.Tensor(shape=x.shape[1:], dtype=np.uint8)
            features = tfds.features.FeaturesDict({"image": image, "label": np.int64})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            splits = {"train": range(8), "test": range(8, len(y))}
            return {name: self._generate_examples(rows) for name, rows in splits.items()}

        def _generate_examples(self, rows):
            return ((row, {"image": x[row], "label": int(y[row])}) for row in rows)

    builder = Images(data_dir=folder, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return folder / "images"


def test_a_broken_download_is_tried_again_and_an_unreadable_copy_is_passed_over(
    served, tmp_path, monkeypatch
):
    folder, url = served
    x, y = publish("mnist", folder)
    redirect(monkeypatch, "mnist", url, folder)
    (mark := folder / "t10k-images-idx3-ubyte.gz.break").touch()
    (theirs := tmp_path / "tfds/mnist/3.0.1").mkdir(parents=True)
    (theirs / "dataset_info.json").write_text('{"fileFormat": "tfrecord", "name": "mnist"}')
    (theirs / "mnist-train.tfrecord-00000-of-00001").write_bytes(b"records")
    before = contents(theirs)
    assert pairs(**afl.data.load("mnist", directory=tmp_path / "tfds").test) == pairs(x[8:], y[8:])
    assert not mark.exists()
    assert contents(theirs) == before


def test_emnist_is_read_by_its_variants_and_by_its_files_names(served, tmp_path, monkeypatch):
    folder, url = served
    x, y = publish("mnist", folder)
    redirect(monkeypatch, "mnist", url, folder)
    ours = afl.data.load("mnist", directory=(root := tmp_path / "tfds"))
    prepared = prepare_with_tfds(tmp_path / "prepared", x, y)
    for variant in ("digits", "letters"):
        shutil.copytree(prepared, root / "emnist" / variant)
    theirs = afl.data.load("emnist/letters", directory=root)
    assert_same_bits((theirs.train, theirs.test), (ours.train, ours.test))
    assert "such as emnist/digits" in refusal(tmp_path, "emnist")
    for file in list(folder.iterdir()):
        file.rename(folder / f"emnist-digits-{file.name.replace('t10k', 'test')}")
    np.testing.assert_array_equal(afl.data.read(folder).test["x"], x[8:])
    (folder / "emnist-letters-train-images-idx3-ubyte.gz").touch()
    with pytest.raises(afl.InputError, match="several sets"):
        afl.data.read(folder)


def refusal(tmp_path, name="mnist"):
    error = refused(f"--config.data.name={name}", f"--config.data.directory={tmp_path}/tfds")
    assert name in error
    return error


def test_a_wrong_file_is_not_used(served, tmp_path, monkeypatch):
    publish("mnist", served[0])
    redirect(monkeypatch, "mnist", served[1])
    assert "expected checksum" in refusal(tmp_path)


def test_without_a_network_the_script_is_named(tmp_path, monkeypatch):
    redirect(monkeypatch, "mnist", f"http://127.0.0.1:{free_port()}")
    assert (
        "cannot be reached. With a network, run: scripts/python scripts/prepare_data.py"
        in refusal(tmp_path)
    )


def test_a_stalled_server_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "STALL_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        redirect(monkeypatch, "mnist", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "sent nothing" in refusal(tmp_path)


def test_a_mistyped_name_gets_a_suggestion(tmp_path):
    assert "Did you mean 'fashion_mnist'?" in refusal(tmp_path, "fashon_mnist")


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="has TensorFlow")
def test_another_set_names_the_extra_that_prepares_it(tmp_path):
    assert "[tensorflow]" in refusal(tmp_path, "kmnist")
