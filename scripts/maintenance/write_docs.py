#!/usr/bin/env python3
"""Writes the manual's tables of settings and of arguments, from the code's declarations."""

import dataclasses
import inspect
import operator
import pathlib
import re
from typing import Any

import afl_sim as afl
from afl_sim.base import declarations
from afl_sim.experiment.settings.config import Section, settings

DOCS = pathlib.Path(__file__).parents[2] / "docs"
DECLARING = {"algorithm": afl.algorithms, "schedule": afl.timing.policies}
MAIN = ["Simulation", "Task", "Data", "timing.Clocks", "Client", "aggregators.Aggregator"]
MANY = 8  # functions with one default, which are then not named


def meanings(documented: Any, headings: str = "Args|Attributes") -> dict[str, str]:
    """The entries under the first such heading of its docstring."""
    block = re.search(rf"^(?:{headings}):\n((?: .*\n?)+)", inspect.getdoc(documented), re.M)[1]
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", block, re.M)
    return {name: " ".join(text.split()).removesuffix(".") for name, text in entries}


def table(header: str, rows: list[tuple[str, str, str]]) -> str:
    lines = [f"| {header} | Default | Meaning |\n|---|---|---|\n"]
    for name, default, text in rows:
        text = re.sub(r"^(a|[a-z]{2,})\b", lambda word: word[0].title(), text)  # but no symbol
        lines.append(f"| `{name}` | {default} | {text} |\n")
    return "".join(lines)


def declared(section: str) -> dict[str, str]:
    """The settings that only some algorithms or policies take, with their defaults there."""
    functions, found = declarations.by_name(DECLARING[section]), {}
    for name, own in sorted(declarations.merged(functions.values()).items()):
        users: dict[object, list[str]] = {}
        for function in (function for function in functions if name in functions[function]):
            users.setdefault(functions[function][name].default, []).append(f"`{function}`")
        groups = [
            ("most" if len(names) > MANY else ", ".join(names)) + f" ({default})"
            for default, names in users.items()
        ]
        ranges = ", or ".join(dict.fromkeys(setting.accepts.words for setting in own))
        found[name] = f"{ranges}. For {'; '.join(groups)}".replace(" (None)", "")
    return found


def of_settings() -> str:
    config, defaults = afl.Config(), settings(afl.Config())
    fields = ((field.name, getattr(config, field.name)) for field in dataclasses.fields(config))
    parts = []
    for name, section in [("", config), *(own for own in fields if isinstance(own[1], Section))]:
        texts = meanings(section) | (declared(name) if name in DECLARING else {})
        paths = {f"{name}.{own}".lstrip("."): text for own, text in texts.items()}
        rows = [(path, f"`{defaults[path]}`", text) for path, text in paths.items()]
        parts.append(f"## {name.title() or 'General'}\n\n{table('Setting', rows)}")
    return "\n".join(parts)


def of_arguments() -> str:
    """An argument that a config has under the same name is explained there."""
    parts, as_settings = [], meanings(afl.Config).keys() - {"seed", "num_clients"}
    for name in MAIN:
        kind = operator.attrgetter(name)(afl)
        parameters, texts, rows = inspect.signature(kind).parameters, meanings(kind), []
        for argument, text in texts.items():
            default = parameters[argument].default
            is_plain = isinstance(default, int | float | None)
            if argument not in as_settings and not re.match("for afl_sim's own use|set by", text):
                shown = (
                    "" if default is inspect.Parameter.empty else getattr(default, "__name__", "")
                )
                rows.append((argument, f"`{default}`" if is_plain else shown, text))
        text = f"### `afl.{name}`\n\n{table('Argument', rows)}"
        if rest := [f"`{argument}`" for argument in texts if argument in as_settings]:
            text += f"\nIt also takes these [settings](config.md#general): {', '.join(rest)}.\n"
        parts.append(text)
    return "\n".join(parts)


def pages() -> dict[pathlib.Path, str]:
    """Each page as it should be."""
    found = {}
    for name, text in {"config.md": of_settings(), "reference.md": of_arguments()}.items():
        before, mark, rest = (DOCS / name).read_text().partition("<!-- written from the code -->\n")
        found[DOCS / name] = f"{before}{mark}\n{text}\n{rest[rest.index('<!-- end -->') :]}"
    return found


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
