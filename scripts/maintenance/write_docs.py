#!/usr/bin/env python3
"""Writes the parts of the manual that follow from the code, or from the leaderboard's scores."""

import dataclasses
import inspect
import pathlib
import re
import sys

import pandas as pd

import afl_sim as afl
from afl_sim.base import declarations
from afl_sim.experiment.settings.config import settings
from afl_sim.experiment.settings.methods import POLICIES
from afl_sim.experiment.settings.sections import Section

HERE = pathlib.Path(__file__).parent
sys.path += [str(HERE), str(HERE.parent)]
import docstrings  # noqa: E402
from ranking import report  # noqa: E402

DOCS = HERE.parents[1] / "docs"
DECLARING = {
    "algorithm": declarations.by_name(afl.algorithms),
    "schedule": {name: declarations.declared(policy) for name, policy in POLICIES.items()},
}
MANY = 8  # functions with one default, which are then not named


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
        sources = map(inspect.getdoc, (*section.sources, section))
        texts = {k: text for one in sources for k, text in docstrings.entries(one).items()}
        names = [field.name for field in dataclasses.fields(section) if field.name in texts]
        texts = {k: texts[k] for k in names} | (declared(name) if name in DECLARING else {})
        paths = {f"{name}.{setting}".lstrip("."): text for setting, text in texts.items()}
        rows = [[f"`{path}`", f"`{defaults[path]}`", text] for path, text in paths.items()]
        table = docstrings.table(["Setting", "Default", "Meaning"], rows)
        parts.append(f"## {name.title() or 'General'}\n\n{table}")
    return "\n".join(parts)


def pages() -> dict[pathlib.Path, str]:
    """Each page as it should be."""
    scores = pd.read_csv(DOCS / "leaderboard.csv")
    parts = {"settings": of_settings(), "reference": docstrings.markdown()}
    parts |= {x.__name__: x(scores) for x in (report.shared, report.defences, report.personal)}
    marks = re.compile(r"(<!-- written: (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    return {
        page: marks.sub(lambda match: f"{match[1]}\n\n{parts[match[2]]}\n{match[3]}", text)
        for page in DOCS.glob("*.md")
        if marks.search(text := page.read_text())
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
    report.picture(pd.read_csv(DOCS / "leaderboard.csv")).savefig(DOCS / "images/leaderboard.png")
