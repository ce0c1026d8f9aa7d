"""From the flags `--vary` and `--tune` to a sweep's cells."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from afl_sim import algorithms
from afl_sim.base import declarations, errors
from afl_sim.experiment.settings import extras, methods
from afl_sim.experiment.settings.config import Config, resolved
from afl_sim.experiment.settings.config_files import load_with_flags
from afl_sim.experiment.settings.sections import settings_of_methods
from afl_sim.experiment.sweeping.cells import SEEDS, Cell

_MAX_CELLS = 100_000


class _Grid(NamedTuple):
    only_for: list[str]  # values of varied settings; none stands for all
    path: str
    values: list[str]


def make_cells(
    file: str | None, overrides: list[tuple[str, str]], vary: Sequence[str], tune: Sequence[str]
) -> list[Cell]:
    varied, tuned = _parse("vary", vary), _parse("tune", tune)
    _check(varied, tuned)
    seeds = [grid for grid in varied if grid.path in SEEDS]
    cells, used = [], []
    for variant in _variants([grid for grid in varied if grid not in seeds]):
        name = _describe(variant)
        # `get_config` may have no default for an argument that is tuned.
        first = [(g.path, g.values[0]) for g in tuned if g.path.startswith(extras.PREFIX)]
        probe = load_with_flags(file, [*overrides, *first, *variant.items()])
        applying = _applying(tuned, variant, probe)
        used += applying
        for choice in _choices([*applying, *seeds]):
            # Loaded for each cell, since a function in the file may refer to its own config.
            config = load_with_flags(file, [*overrides, *variant.items(), *choice.items()])
            cells.append(Cell(name, _describe(choice), config, is_derived=True))
    for grid, text in zip(tuned, tune, strict=True):
        if grid not in used:
            raise errors.InputError(f"--tune={text} applies to no cell of this sweep.")
    return cells


def _parse(flag: str, texts: Sequence[str]) -> list[_Grid]:
    grids: list[_Grid] = []
    for text in texts:
        name, _, values = text.partition("=")
        condition, _, path = name.rpartition(":")
        grid = _Grid(_split(condition), path.removeprefix("config."), _split(values))
        if not grid.values or grid[:2] in [other[:2] for other in grids]:
            raise errors.InputError(f"--{flag} takes NAME=VALUE, once for a name, not {text!r}.")
        grids.append(grid)
    return grids


def _split(text: str) -> list[str]:
    """A comma within brackets belongs to its value, as in `(1,),(1,0.5)`."""
    return [value.strip() for value in re.split(r",(?![^(\[]*[)\]])", text)] if text else []


def _check(varied: list[_Grid], tuned: list[_Grid]) -> None:
    if both := {grid.path for grid in tuned} & {*SEEDS, *(grid.path for grid in varied)}:
        raise errors.InputError(f"{min(both)} cannot be tuned: it is varied, or a seed.")
    if any(grid.only_for and grid.path in SEEDS for grid in varied):
        raise errors.InputError("--vary gives seeds to all rows alike, so leave out the colon.")
    compared = [grid for grid in varied if grid.path not in SEEDS]
    general = [grid for grid in compared if not grid.only_for]
    for flag, grids, sources in (("vary", varied, general), ("tune", tuned, compared)):
        known = [value for grid in sources for value in grid.values]
        for value in (value for grid in grids for value in grid.only_for if value not in known):
            hint = errors.suggestion(value, known)
            raise errors.InputError(f"--{flag} is for {value!r}, which no --vary has.{hint}")
    by_size = sorted([*varied, *tuned], key=lambda grid: len(grid.values))
    most = {grid.path: len(grid.values) for grid in by_size}
    if math.prod(most.values()) > _MAX_CELLS:
        raise errors.InputError(f"A sweep may have at most {_MAX_CELLS:,} cells.")


def _variants(varied: list[_Grid]) -> Iterator[dict[str, str]]:
    """A grid for certain values divides their rows further, or replaces a general one there."""
    seen = []
    for general in _choices([grid for grid in varied if not grid.only_for]):
        applying = [grid for grid in varied if set(grid.only_for) & set(general.values())]
        for special in _choices(applying):
            if (variant := general | special) not in seen or not special:
                seen.append(variant)
                yield variant


def _applying(tuned: list[_Grid], variant: dict[str, str], config: Config) -> list[_Grid]:
    """A grid for certain values wins over a general one for the same setting."""
    by_path: dict[str, _Grid] = {}
    for grid in tuned:
        if set(grid.only_for) & set(variant.values()):
            by_path[grid.path] = grid
        elif not grid.only_for and _has_setting(config, grid.path):
            by_path.setdefault(grid.path, grid)
    return list(by_path.values())


def _has_setting(config: Config, path: str) -> bool:
    """Only the rules' own settings are not common to all configs."""
    section, _, name = path.partition(".")
    rule = resolved(config).algorithm
    declared = [*declarations.by_name(algorithms).values(), settings_of_methods(config.algorithm)]
    if section != "algorithm" or not any(name in known for known in declared):
        return True
    setting = methods.settings(rule.name, rule.methods).get(name)
    return bool(setting and (declarations.OF_CLIENT in setting.tags or rule.aggregator is None))


def _choices(grids: list[_Grid]) -> Iterator[dict[str, str]]:
    for values in itertools.product(*(grid.values for grid in grids)):
        yield {grid.path: value for grid, value in zip(grids, values, strict=True)}


def _describe(choice: dict[str, str]) -> str:
    return ", ".join(f"{path}={value}" for path, value in choice.items() if path not in SEEDS)
