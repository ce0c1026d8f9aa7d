"""Runs a model from a file of `run.export`, without afl_sim.

    model = Exported("model.safetensors", MyModule())  # a PyTorch module, or none for `logreg`
    model(model.encode(rows))  # the logits of a table's rows, in the order of model.class_names
    model([model.pixels(file)])  # those of an image

It takes cells that pandas can read, so first convert any such as `$1,200` or `?`. It takes other
arrays with any channels last. Three entries of `inputs` need steps of your own. With `takes_ids`,
the module gets whole numbers as they are. With `padding`, the zeros at that end of a sequence stay
zeros. With `window`, an example is that many encoded rows. A Flax model's file has them too.
"""

import json

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.numpy import load_file


def logreg(path):
    arrays = load_file(path)
    assert set(arrays) == {"weights", "bias"}, "This is no `logreg`, so give its PyTorch module."
    return lambda x: x.reshape(len(x), -1) @ arrays["weights"].T + arrays["bias"]


def in_pytorch(path, module, how):
    import torch
    from safetensors.torch import load_model

    def forward(x):
        x = torch.tensor(x, dtype=torch.float32)
        return module(x.movedim(-1, 1) if how["has_channels"] else x).detach().numpy()

    load_model(module.eval(), path)
    return forward


class Exported:
    def __init__(self, path, module=None):
        with safe_open(path, "np") as file:
            facts = json.loads(file.metadata()["afl_sim"])
        assert not facts["frozen"], "First load the frozen weights that the run began with."
        self.class_names, self.how = facts["class_names"], facts["inputs"]
        self.forward = logreg(path) if module is None else in_pytorch(path, module, self.how)

    def __call__(self, x):
        how = self.how
        outputs = self.forward((np.array(x) - how["mean"]) / how["deviation"])
        outputs = outputs[:, : how["classes"]] if how["classes"] else outputs
        return outputs * how["label_deviation"] + how["label_mean"]

    def encode(self, rows):
        rows = rows.rename(columns=lambda name: name.strip().lower())
        return np.stack([self.feature(rows[own["column"]], own) for own in self.how["features"]], 1)

    def feature(self, column, own):
        text = column.astype("string").str.strip().str.lower()
        if "values" in own:
            values = text.map(own["values"])
        elif "day_first" in own:
            dates = pd.to_datetime(text, dayfirst=own["day_first"], utc=True)
            seconds = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
            if "wave" in own:
                values = getattr(np, own["wave"])(2 * np.pi * seconds / own["period"])
            else:
                values = (seconds - own["origin"]) / 86400
        else:
            values = (
                pd.to_numeric(text.map(lambda cell: self.how["words"].get(cell, cell)))
                - own["origin"]
            )
        return (
            values.astype(float).fillna(np.nan if own["fill"] is None else own["fill"]).to_numpy()
        )

    def pixels(self, file):
        height, width, channels = self.how["shape"]
        image = ImageOps.exif_transpose(Image.open(file)).convert("RGB" if channels == 3 else "L")
        if image.size != (width, height):
            size = [width * length // min(image.size) for length in image.size]
            left, top = (size[0] - width) // 2, (size[1] - height) // 2
            image = image.resize(size, Image.BICUBIC).crop((left, top, left + width, top + height))
        return np.atleast_3d(image)
