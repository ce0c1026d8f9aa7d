"""Texts as examples: of next-token prediction, or with a class each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from afl_sim.base import errors
from afl_sim.data.dataset import Dataset, Notes, encode, with_test_clients
from afl_sim.data.options import Options

PADDING_LABEL, PIECE_LENGTH, MAX_BYTES = -100, 80, 1000
MAX_TOKENS = 512  # of the default length, where the texts decide it
_UNKNOWN = "\ufffd"


def as_bytes(texts: np.ndarray, length: int, notes: Notes) -> np.ndarray:
    """Each byte plus 1, which fits no vocabulary. Zeros in front fill a short text up."""
    errors.check_size("The texts", 5 * length * len(texts))
    encoded = [text.encode(errors="replace") for text in texts]
    if cut := sum(len(text) > length for text in encoded):
        notes.add(f"{cut:,} texts were cut to data.sequence_length, {length:,} bytes.")
    rows = b"".join(text[:length].rjust(length, b"\xff") for text in encoded)  # which UTF-8 lacks
    return (np.frombuffer(rows, np.uint8).reshape(-1, length) + np.uint8(1)).astype(np.int32)


def as_tokens(texts: np.ndarray, length: int, tokenize: Any, notes: Notes) -> np.ndarray:
    """Within the tokenizer's frame of special tokens. -1 fills a short text up."""
    errors.check_size("The texts", 4 * length * len(texts))
    (before, after), rows = _frame(tokenize), np.full((len(texts), length), -1, np.int32)
    errors.whole(len(before) + len(after) + 1, 10**5).check(sequence_length=length)
    room, tokens = length - len(before) - len(after), tokenize(list(texts))
    if cut := sum(len(ids) > room for ids in tokens):
        notes.add(f"{cut:,} texts were cut to data.sequence_length, {length:,} tokens.")
    for row, ids in zip(rows, tokens, strict=True):
        framed = [*before, *ids[:room], *after]
        row[: len(framed)] = framed
    return rows


def longest_in_tokens(texts: np.ndarray, tokenize: Any) -> int:
    return min(max(map(len, tokenize(list(texts)))) + sum(map(len, _frame(tokenize))), MAX_TOKENS)


def _frame(tokenize: Any) -> tuple[list[int], list[int]]:
    """A user's own function has none."""
    return getattr(tokenize, "frame", ([], []))


def are_next_characters(texts: np.ndarray, labels: np.ndarray) -> bool:
    """As in LEAF's Shakespeare: the texts have one length, and hold the labels' characters too."""
    marks = set(labels[:10_000].tolist())
    if not all(isinstance(mark, str) and len(mark) == 1 for mark in marks):
        return False
    known = marks.intersection("".join(texts[:10_000]))
    return len(set(map(len, texts))) == 1 and 2 * len(known) > len(marks)


def as_dataset(
    texts: np.ndarray,
    following: np.ndarray | None,
    test: np.ndarray,
    owners: np.ndarray | None,
    options: Options,
    notes: Notes,
    reference: np.ndarray | None = None,
    prompts: np.ndarray | None = None,
) -> tuple[Dataset, np.ndarray]:
    """Cuts the texts into pieces, and also gives each training piece's text.

    Where each text comes with the character `following` it, as in LEAF, only that one counts.
    With `prompts`, each text is one piece with its prompt, of which only the text counts.
    """
    length, vocabulary = options.sequence_length or PIECE_LENGTH, None
    if following is not None:
        texts, length = texts + following, length if options.tokenize else len(texts[0])
    listed = [text.replace("\r\n", "\n") for text in texts]
    heads: Any = [""] * len(texts) if prompts is None else prompts
    heads = [prompt.replace("\r\n", "\n") for prompt in heads]
    if tokenize := options.tokenize:
        heads = [[*_frame(tokenize)[0], *lead] for lead in tokenize(heads)]
        end = [] if prompts is None or getattr(tokenize, "end", None) is None else [tokenize.end]  # type: ignore[attr-defined]
        pairs = zip(heads, tokenize(listed), strict=True)
        tokens = [np.array([*head, *body, *end], np.int32) for head, body in pairs]
        ids, lengths = np.concatenate(tokens), np.array(list(map(len, tokens)))
    else:
        listed = [head + body for head, body in zip(heads, listed, strict=True)]
        points, lengths = _code_points(listed), np.array(list(map(len, listed)))
        known = points if reference is None else _code_points([*reference, _UNKNOWN])
        known = np.flatnonzero(np.bincount(known))
        places = np.full(0x110000, known.searchsorted(ord(_UNKNOWN)), np.int32)
        places[known] = range(len(known))
        ids, vocabulary = places[points], list(map(chr, known))
    firsts, skipped = np.cumsum(lengths) - lengths, np.array(list(map(len, heads)))
    if prompts is not None:
        length = options.sequence_length or min(max(1, lengths.max() - 1), MAX_TOKENS)
        if cut := np.count_nonzero(lengths > length + 1):
            notes.add(f"{cut:,} prompts with their responses were cut to {length:,} tokens.")
        # A prompt loses its start, down to half of the piece, and then a response its end.
        lost = np.clip(lengths - length - 1, 0, np.maximum(skipped - (length + 1) // 2, 0))
        firsts, skipped = firsts + lost, skipped - lost
        lengths = np.minimum(lengths - lost, length + 1) * (lengths - lost > skipped)
    counts = -(-np.maximum(lengths - 1, 0) // length)
    errors.check_size("The texts in pieces", 24 * length * int(counts.sum()))
    if short := np.count_nonzero(counts == 0):
        notes.add(f"{short:,} texts were left out for having fewer than two tokens.")
    rows, ends = np.repeat(np.arange(len(counts)), counts), firsts + lengths
    if (held := test[rows]).all() or not held.any():
        raise errors.InputError("needs a text of two tokens or more for training, and for testing.")
    earlier = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    places = (firsts[rows] + length * earlier)[:, None] + np.arange(length)
    real = places + 1 < ends[rows, None]
    x = np.where(real, ids.take(places, mode="clip"), np.int32(0))
    is_scored = real & (places + 1 >= (firsts + skipped)[rows, None])
    y = np.where(is_scored, ids.take(places + 1, mode="clip"), np.int32(PADDING_LABEL))
    kind = f"{len(vocabulary):,} distinct characters" if vocabulary else "tokens"
    notes.add(f"{len(test):,} texts of {kind} became {len(x):,} pieces of {length:,} predictions.")
    if following is not None and vocabulary:
        y[:, :-1] = PADDING_LABEL
        notes.add("Only the last prediction of each piece counts.")
    train, tested = ({"x": x[mask], "y": y[mask]} for mask in (~held, held))
    clients, names = (None, None) if owners is None else encode(owners[rows[~held]])
    fitted = "the vocabulary of characters" if vocabulary and reference is None else None
    if prompts is not None and not options.sequence_length:
        fitted = fitted or "the default of data.sequence_length"
    dataset = Dataset(
        train, tested, clients, names, is_text=True, vocabulary=vocabulary, fitted=fitted
    )
    if owners is not None:
        dataset = with_test_clients(dataset, owners[rows[held]], notes)
    return dataset, rows[~held]


def _code_points(texts: Sequence[str]) -> np.ndarray:
    return np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.int32)
