"""The docstrings of all public names as Markdown, which reads the same in the repository."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import afl_sim as afl

SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Examples):\n((?: .*\n?|\n(?= ))+)", re.M)
INTERNAL = re.compile("for afl_sim's own use|set by")
WORD = re.compile(r"^(?!(?:beta|eps|eta|lambda|rho)\b)(a|[a-z]{2,})\b")  # and no symbol
# Records that the simulation makes, whose constructors are of no use to a reader.
RECEIVED = "Arrival Event Job Layer LocalStep Population Run State Statistics Update".split()  # noqa: SIM905


def entries(docstring: str, kinds: tuple[str, ...] = ("Args", "Attributes")) -> dict[str, str]:
    """Those of its first such section, by their names."""
    block = next((text for kind, text in SECTION.findall(docstring) if kind in kinds), "")
    found = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", block, re.M)
    return {name: " ".join(text.split()).removesuffix(".") for name, text in found}


def table(header: list[str], rows: list[list[str]]) -> str:
    """The last cell of a row is a sentence."""
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for *cells, text in rows:
        cells.append(WORD.sub(lambda word: word[0].title(), text).replace("|", r"\|"))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def markdown() -> str:
    parts = list(filter(None, _described("afl", afl)))
    names = [part.removeprefix("## ") for part in parts if part.startswith("## ")]
    contents = ", ".join(f"[`{name}`](#{name.replace('.', '')})" for name in names)
    return "\n\n".join([f"The modules are {contents}.", *parts]) + "\n"


def _described(path: str, thing: Any) -> Iterator[str]:
    if isinstance(thing, ModuleType):
        yield from (f"## {path}", _text(thing.__doc__))
        members = {name: getattr(thing, name) for name in thing.__all__}
        for name in sorted(members, key=lambda name: inspect.ismodule(members[name])):
            if thing is afl or getattr(afl, name, None) is not members[name]:
                yield from _described(f"{path}.{name}", members[name])
        return
    yield f"### {path}"
    if thing is afl.Config:
        yield "Its fields are [the settings](config.md)."
    elif inspect.isclass(thing):
        yield from _of_class(thing)
    else:
        yield from (f"`{path.rpartition('.')[2]}{_signature(thing)}`", _text(thing.__doc__))


def _of_class(kind: type) -> Iterator[str]:
    """Its properties join its fields in one table."""
    docstring = inspect.cleandoc(kind.__doc__) + "\n"
    if (given := entries(docstring)) and kind.__name__ not in RECEIVED:
        unused = {name for name, text in given.items() if INTERNAL.match(text)}
        if "Args:" in docstring:
            yield f"`{kind.__name__}{_signature(kind.__init__, unused)}`"
        elif "never construct" not in docstring:
            unused |= inspect.signature(kind).parameters.keys() - given.keys()
            yield f"`{kind.__name__}{_signature(kind, unused)}`"
    fields, methods = entries(docstring, ("Attributes",)) or _commented_fields(kind), []
    for name, member in vars(kind).items():
        if name.startswith("_") or name in fields or not member.__doc__:
            continue
        if isinstance(member, property | functools.cached_property):
            fields[name] = " ".join(member.__doc__.split()).removesuffix(".")
        elif inspect.isfunction(member):
            methods.append(f"**`.{name}{_signature(member)}`** {_text(member.__doc__)}")
    yield _text(SECTION.sub(lambda match: "" if match[1] != "Args" else match[0], docstring))
    yield _listed("Field", fields).strip()
    yield from (_text(match[0]) for match in SECTION.finditer(docstring) if match[1] == "Examples")
    yield from methods


def _commented_fields(kind: type) -> dict[str, str]:
    lines = inspect.getsource(kind) if kind.__module__.startswith("afl_sim.core.") else ""
    return dict(re.findall(r"^    (\w+): [^#\n]*(?:# ([^#\n]*[^#\s]))?", lines, re.M))


def _listed(title: str, meanings: dict[str, str]) -> str:
    rows = [[f"`{name}`", text] for name, text in meanings.items() if not INTERNAL.match(text)]
    return table([title, "Meaning"], rows) if rows else ""


def _text(docstring: str | None) -> str:
    def section(match: re.Match[str]) -> str:
        kind, block = match.groups()
        if kind == "Args":
            return _listed("Argument", entries(match[0]))
        if kind == "Examples":
            words, prompt, code = inspect.cleandoc(f"\n{block}").partition(">>>")
            return f"{words}```pycon\n{prompt}{code}\n```\n"
        words = " ".join(block.split())
        return f"{kind} {words[0].lower()}{words[1:]}\n"

    docstring = docstring or ""
    docstring = docstring if SECTION.match(docstring) else inspect.cleandoc(docstring)
    return re.sub(r"\n{3,}", "\n\n", SECTION.sub(section, f"{docstring}\n")).strip()


def _signature(function: Any, unused: frozenset[str] | set[str] = frozenset()) -> str:
    """Without annotations, and with `...` for a default that has no short form."""
    shown, is_named = [], False
    for argument in inspect.signature(function).parameters.values():
        is_named |= argument.name in unused  # from there on, their places are not those shown
        if is_named and argument.kind is argument.POSITIONAL_OR_KEYWORD:
            argument = argument.replace(kind=argument.KEYWORD_ONLY)
        default = argument.default
        if not (default is argument.empty or isinstance(default, int | float | str | tuple | None)):
            default = ...
        if argument.name not in {"self", *unused}:
            shown.append(argument.replace(default=default, annotation=argument.empty))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")
