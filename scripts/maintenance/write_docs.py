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
from afl_sim.experiment.settings.config import settings
from afl_sim.experiment.settings.methods import POLICIES
from afl_sim.experiment.settings.sections import Section

DOCS = pathlib.Path(__file__).parents[2] / "docs"
DECLARING = {
    "algorithm": declarations.by_name(afl.algorithms),
    "schedule": {name: declarations.declared(policy) for name, policy in POLICIES.items()},
}
MAIN = ["Simulation", "Task", "Data", "timing.Clocks", "Client", "aggregators.Aggregator"]
MANY = 8  # functions with one default, which are then not named


def meanings(documented: Any, headings: str = "Args|Attributes") -> dict[str, str]:
    """The entries under the first such heading of its docstring."""
    block = re.search(rf"^(?:{headings}):\n((?: .*\n?)+)", inspect.getdoc(documented), re.M)
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", block[1] if block else "", re.M)
    return {name: " ".join(text.split()).removesuffix(".") for name, text in entries}


def table(header: str, rows: list[tuple[str, str, str]]) -> str:
    lines = [f"| {header} | Default | Meaning |\n|---|---|---|\n"]
    for name, default, text in rows:
        text = re.sub(r"^(a|[a-z]{2,})\b", lambda word: word[0].title(), text)  # but no symbol
        lines.append(f"| `{name}` | {default} | {text} |\n")
    return "".join(lines)


def declared(section: str) -> dict[str, str]:
    """The settings that only some algorithms or policies take, with their defaults there."""
    functions, found = DECLARING[section], {}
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
        texts = {
            k: text for one in (*section.sources, section) for k, text in meanings(one).items()
        }
        names = [field.name for field in dataclasses.fields(section) if field.name in texts]
        texts = {k: texts[k] for k in names} | (declared(name) if name in DECLARING else {})
        paths = {f"{name}.{setting}".lstrip("."): text for setting, text in texts.items()}
        rows = [(path, f"`{defaults[path]}`", text) for path, text in paths.items()]
        parts.append(f"## {name.title() or 'General'}\n\n{table('Setting', rows)}")
    return "\n".join(parts)


def of_arguments() -> str:
    parts = []
    for name in MAIN:
        kind = operator.attrgetter(name)(afl)
        parameters, texts, rows = inspect.signature(kind).parameters, meanings(kind), []
        for argument, text in texts.items():
            default = parameters[argument].default
            is_plain = isinstance(default, int | float | None)
            if not re.match("for afl_sim's own use|set by", text):
                shown = (
                    "" if default is inspect.Parameter.empty else getattr(default, "__name__", "")
                )
                rows.append((argument, f"`{default}`" if is_plain else shown, text))
        parts.append(f"### `afl.{name}`\n\n{table('Argument', rows)}")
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
