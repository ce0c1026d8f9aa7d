"""Published experiments, for scripts/reproduce.py. Their tolerances were fixed before they ran."""

from typing import NamedTuple

FASHION_MNIST = (
    "Get Fashion-MNIST's four files from github.com/zalandoresearch/fashion-mnist, or from "
    "Debian's package dataset-fashion-mnist."
)


class Figure(NamedTuple):
    name: str
    values: list[float]  # for each seed
    published: str
    accepted: tuple[float, float]  # for their mean
