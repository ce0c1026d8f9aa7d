"""The manual's examples and the notebooks run."""

import dataclasses
import doctest
import importlib.util
import pkgutil
import re
import runpy
import shlex
import sys

import nbclient
import nbformat
import pytest
from helpers import ROOT, command

import afl_sim as afl
from afl_sim import main, sweep
from afl_sim.experiment.settings.config import settings
from afl_sim.experiment.sweeping import workers

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
COMMANDS = {"scripts/run": main, "afl-sim": main, "python -m afl_sim.sweep": sweep}


def blocks(page, languages="python|sh"):
    pattern = rf'^```({languages})(?: title="(\S+)")?\n(.*?)^```'
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def lines(code):
    return code.replace("\\\n", "").splitlines()


def with_one_seed(code):
    return re.sub(r"--vary=seed=\S+", "--vary=seed=0", code)


def run_line(line, monkeypatch):
    # The two ends of each grid show that a sweep runs.
    line = re.sub(r"(--tune=\S+=[^,\s]+),\S+,", r"\1,", with_one_seed(line))
    if line.startswith("scripts/python"):
        _, script, *arguments = shlex.split(line)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / script), run_name="__main__")
    elif not line.startswith("scripts/test"):
        (prefix,) = filter(line.startswith, COMMANDS)
        arguments = shlex.split(line.removeprefix(prefix), comments=True)
        ended = command(*arguments, module=COMMANDS[prefix])
        assert ended.returncode == line.endswith("# exits with 1"), ended.stderr


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch, optimized):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workers, "size", lambda cells: 1)  # the other core is taken
    for folder in ("configs", "docs"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    namespace = {"__name__": "example"}
    for language, file, code in blocks(page):
        if file:
            (tmp_path / file).write_text(code)
            afl.load_config(file)
        elif language == "sh":
            for line in lines(code):
                run_line(line, monkeypatch)
        elif "from torch" not in code or importlib.util.find_spec("torch"):
            exec(code, namespace)


def test_only_the_install_and_the_long_scripts_are_not_run():
    """Of those scripts, the flags must exist."""
    found = [x for page in MANUAL for *_, code in blocks(page, "console") for x in lines(code)]
    for line in (line for line in found if not line.startswith(("python3 -m venv", "pip install"))):
        _, script, *flags = shlex.split(line)
        assert script in ("scripts/benchmark.py", "scripts/leaderboard.py")
        assert all(f'"{flag.partition("=")[0]}"' in (ROOT / script).read_text() for flag in flags)


def test_the_manual_is_short_and_each_page_starts_with_an_example():
    texts = {page.name: page.read_text() for page in MANUAL}
    assert len(texts) <= 20
    del texts["changelog.md"]
    own = [re.sub("<!-- written.*?<!-- end -->", "", x, flags=re.DOTALL) for x in texts.values()]
    assert len(" ".join(own).split()) <= 22_000
    for name, text in texts.items():
        before, language = re.match(r"(.*?)```(\w+)", text, re.DOTALL).groups()
        assert language in ("python", "sh"), name
        assert len(before.split()) < 150, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_every_setting_is_listed_with_its_default():
    listed = re.findall(r"^\| `(\S+)` \| `(\S+)` \|", (ROOT / "docs/config.md").read_text(), re.M)
    assert dict(listed) == {path: str(value) for path, value in settings(afl.Config()).items()}


def test_the_parts_that_are_written_from_the_code_are_current(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for page, text in runpy.run_path(ROOT / "scripts/maintenance/write_docs.py")["pages"]().items():
        assert page.read_text() == text


def test_the_reference_has_every_public_name_and_the_citation_this_version():
    text = (ROOT / "docs/reference.md").read_text()
    assert set(re.findall(r"^#+ afl\.(\w+)", text, re.M)) == set(afl.__all__)
    for kind in (afl.LocalStep, afl.aggregators.Arrival):
        section = text.partition(f".{kind.__name__}\n")[2].partition("\n#")[0]
        assert all(f"| `{field.name}` |" in section for field in dataclasses.fields(kind))
    assert f"\nversion: {afl.__version__}\n" in (ROOT / "CITATION.cff").read_text()


def test_docstring_examples_run():
    modules = pkgutil.walk_packages(afl.__path__, "afl_sim.", onerror=lambda name: None)
    names = [module.name for module in modules if ".pytorch" not in module.name]  # an extra
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebooks_run_and_show_a_picture(path, tmp_path, monkeypatch):
    for name in ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS") * (path.stem == "quick_start"):
        monkeypatch.delenv(name, raising=False)
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = with_one_seed(cell.source)
    notebook = nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
