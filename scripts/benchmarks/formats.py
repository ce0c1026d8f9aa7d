"""Reading each federated format at the size of federated EMNIST.

usage: formats.py FOLDER_OF_FASHION_MNIST [HDF5 | Parquet | LEAF | npz ...]
"""

import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import h5py
import numpy as np
import pyarrow.parquet
from PIL import Image

import afl_sim as afl
from afl_sim.base.records import count_bytes

CLIENTS, EACH, JSON_FILES = 3400, {"train": 100, "test": 10}, 34


def write(kind: str, folder: pathlib.Path, source: str) -> None:
    """A few thousand of the source's images, again and again, since writing is not timed."""
    examples = afl.data.read(source).train
    images, labels = examples["x"][:3000, ..., 0], examples["y"][:3000]
    pixels = np.float32(images / 255)
    texts = [",".join(f"{value:.3g}" for value in row.ravel()) for row in pixels]
    for split, each in EACH.items():
        rows = np.arange(CLIENTS * each).reshape(CLIENTS, each) % len(images)
        if kind == "HDF5":
            with h5py.File(folder / f"emnist_{split}.h5", "w") as file:
                for client, own in enumerate(rows):
                    file[f"examples/{client}/pixels"] = pixels[own]
                    file[f"examples/{client}/label"] = labels[own]
        elif kind == "Parquet":
            cells = [{"bytes": png(image), "path": None} for image in images]
            columns = {"image": [cells[row] for row in rows.ravel()], "label": labels[rows.ravel()]}
            table = pyarrow.table(columns | {"client": np.arange(CLIENTS).repeat(each)})
            pyarrow.parquet.write_table(table, folder / f"{split}.parquet", use_dictionary=False)
        elif kind == "LEAF":
            (folder / split).mkdir()
            for part, clients in enumerate(np.array_split(range(CLIENTS), JSON_FILES)):
                users = (
                    f'"{c}": {{"y": {labels[rows[c]].tolist()}, "x": [['
                    + "],[".join(texts[row] for row in rows[c])
                    + "]]}"
                    for c in clients
                )
                (folder / split / f"{part}.json").write_text(
                    '{"user_data": {' + ",".join(users) + "}}"
                )
        else:
            (folder / split).mkdir()
            for client, own in enumerate(rows):
                np.savez(folder / split / str(client), x=pixels[own], y=labels[own])


def png(image: np.ndarray) -> bytes:
    Image.fromarray(image).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def read(folder: str) -> None:
    def peak_bytes() -> int:
        return 1024 * int(
            pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        )

    before, began = peak_bytes(), time.perf_counter()
    dataset = afl.data.read(folder)
    memory = (peak_bytes() - before) / count_bytes((dataset.train, dataset.test))
    print(json.dumps([time.perf_counter() - began, memory]))


def main(source: str, *kinds: str) -> None:
    print(
        "| Format | First start, s | Second start, s | Peak memory, over the arrays' |"
        "\n|---|---|---|---|"
    )
    for kind in kinds or ("HDF5", "Parquet", "LEAF", "npz"):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
            write(kind, pathlib.Path(folder), source)
            command, environment = (
                [sys.executable, __file__, "--read", folder],
                os.environ | {"XDG_CACHE_HOME": cache},
            )
            first, second = (
                json.loads(subprocess.check_output(command, env=environment)) for _ in "12"
            )
        print(
            f"| {kind} | {first[0]:.0f} | {second[0]:.1f} | {max(first[1], second[1]):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    read(sys.argv[2]) if sys.argv[1] == "--read" else main(*sys.argv[1:])
