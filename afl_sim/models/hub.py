"""Pretrained models in Hugging Face's layout, by name or from a folder."""

import functools
import importlib
import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

from afl_sim.base import errors

_PATIENCE_SECONDS = 10


def find(source: str | os.PathLike[str], name: str) -> pathlib.Path:
    """A file of a model. It is downloaded once, and after that needs no network."""
    source = os.path.expanduser(source)
    if os.path.isdir(source) or source.startswith((".", "/")):
        if not (path := pathlib.Path(source, name)).is_file():
            raise errors.InputError(f"model.pretrained: there is no {path}.")
        return path
    hub = _library("huggingface_hub")
    try:
        if not isinstance(cached := hub.try_to_load_from_cache(source, name), str):
            # A download would try again for minutes.
            hub.get_hf_file_metadata(hub.hf_hub_url(source, name), timeout=_PATIENCE_SECONDS)
            cached = hub.hf_hub_download(source, name)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise errors.InputError(
            f"model.pretrained={source} is no folder, and Hugging Face does not give its {name}: "
            f"{cause:.200}. If this machine is offline, download the model on another, and give "
            "its folder."
        ) from error
    return pathlib.Path(cached)


def read_config(source: str | os.PathLike[str]) -> dict[str, Any]:
    with errors.reading(path := find(source, "config.json"), "JSON"):
        return dict(json.loads(path.read_bytes()))


class Tokenizer:
    """`texts -> their ids`, without special tokens. It reads its files when it is first used.

    It serves GPT-2, which needs neither PyTorch nor `transformers`.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._source = source

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, False)

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the model expects before and after a text."""
        (plain,), (framed,) = (self._encode(["a"], framing) for framing in (False, True))
        first = framed.index(plain[0])
        return framed[:first], framed[first + len(plain) :]

    @functools.cached_property
    def end(self) -> int | None:
        """The id that ends a response."""
        found = read_config(self._source).get("eos_token_id")
        return found[0] if isinstance(found, list) else found

    def _encode(self, texts: Sequence[str], is_framed: bool) -> list[list[int]]:
        found = self._encoder.encode_batch(list(texts), add_special_tokens=is_framed)
        return [encoding.ids for encoding in found]

    @functools.cached_property
    def _encoder(self) -> Any:
        library, path = _library("tokenizers"), find(self._source, "tokenizer.json")
        with errors.reading(path, "a tokenizer"):
            whole = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
            loaded = library.Tokenizer.from_str(json.dumps(whole))
        return loaded.compile() if hasattr(loaded, "compile") else loaded  # from tokenizers 1.0 on


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise errors.InputError("Pretrained models need: pip install '.[text]'") from None
