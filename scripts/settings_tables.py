#!/usr/bin/env python3
"""Writes the tables of docs/config.md that follow from what algorithms and policies declare."""

import pathlib
import re

from afl_sim import algorithms
from afl_sim.base import declarations
from afl_sim.experiment.settings.config import accepted
from afl_sim.timing import policies

PAGE = pathlib.Path(__file__).parents[1] / "docs/config.md"
MODULES = {"algorithm": algorithms, "schedule": policies}
HEADER = "| Setting | Default | Taken by, and the default there | Accepts |\n|---|---|---|---|\n"


def table(section: str) -> str:
    functions, rows = declarations.by_name(MODULES[section]), []
    for name in sorted(declarations.merged(functions.values())):
        users: dict[object, list[str]] = {}
        for function, own in functions.items():
            if name in own:
                users.setdefault(own[name].default, []).append(f"`{function}`")
        taken = "; ".join(f"{', '.join(own)}: {default}" for default, own in users.items())
        accepts = accepted()[f"{section}.{name}"].words.removesuffix(", or None")
        rows.append(f"| `{section}.{name}` | `None` | {taken} | {accepts} |\n")
    return HEADER + "".join(rows)


def updated(text: str) -> str:
    old = re.escape(HEADER) + r"\| `(\w+)\..*\n(?:\|.*\n)*"
    return re.sub(old, lambda match: table(match[1]), text)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
