"""A pretrained model's own tokenizer and image processor. Each is loaded when it is first used."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from afl_sim import pytorch
from afl_sim.base import errors
from afl_sim.models import hub
from afl_sim.pytorch.graphs import cause

pytorch.require("transformers", "peft")

import transformers  # noqa: E402


def load(kind: str, source: str, **options: Any) -> Any:
    """With the class of `transformers` that has that name."""
    hub.read_config(source)  # which says in one line if it is not to be had
    path = os.path.expanduser(source)
    try:
        with quiet():
            return getattr(transformers, kind).from_pretrained(path, **options)
    except (OSError, ValueError, ImportError) as error:
        problem = f"model.pretrained={source} gives no {kind}: {cause(error):.200}"
        raise errors.InputError(problem) from error


class Texts(hub.Tokenizer):
    @functools.cached_property
    def tokenizer(self) -> Any:
        loaded = load("AutoTokenizer", str(self._source))
        if len(loaded) <= len(loaded.all_special_ids):  # it is made even without its files
            raise errors.InputError(f"model.pretrained={self._source} has no tokenizer's files.")
        return loaded

    def _encode(self, texts: Sequence[str], is_framed: bool) -> list[list[int]]:
        found = self.tokenizer(list(texts), add_special_tokens=is_framed, verbose=False)
        return list(found.input_ids)


class Images:
    """The data holds bytes as the processor sizes them, and the model does the rest of its work.

    That rest is an affine map of each pixel, which images of one colour reveal.
    """

    def __init__(self, source: str) -> None:
        self._source = source

    def __call__(self, image: Image.Image) -> np.ndarray:
        matrix, shift = self.colour_map
        shares = (self._processed(image) - shift) @ np.linalg.inv(matrix)
        return np.rint(255 * shares).clip(0, 255).astype(np.uint8)

    @functools.cached_property
    def colour_map(self) -> tuple[np.ndarray, np.ndarray]:
        """From values of 0 to 1, as `pixel @ matrix + shift`."""

        def of_colour(*colour: int) -> np.ndarray:
            found = self._processed(Image.new("RGB", (64, 64), colour))
            return found[len(found) // 2, found.shape[1] // 2].astype(float)

        shift, other = of_colour(0, 0, 0), np.array([40, 100, 200])
        primaries = (255, 0, 0), (0, 255, 0), (0, 0, 255)
        matrix = np.stack([of_colour(*rgb) - shift for rgb in primaries])
        expected = other / 255 @ matrix + shift
        if len(shift) != 3 or not np.allclose(of_colour(*other.tolist()), expected, 1e-3, 1e-3):
            raise errors.InputError(
                f"model.pretrained={self._source} has a processor that does more than size an "
                "image and scale its colours. Give the model as model.module, with its arrays."
            )
        return matrix, shift

    @functools.cached_property
    def _processor(self) -> Any:
        return load("AutoImageProcessor", self._source, backend="pil")

    def _processed(self, image: Image.Image) -> np.ndarray:
        return np.moveaxis(self._processor(image, return_tensors="np").pixel_values[0], 0, -1)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    logs, had_bars = transformers.logging, transformers.logging.is_progress_bar_enabled()
    level = logs.get_verbosity()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()
