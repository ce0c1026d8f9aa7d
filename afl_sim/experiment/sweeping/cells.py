"""One run of a sweep, and its names."""

import dataclasses
import functools
import hashlib
import re

from afl_sim import algorithms
from afl_sim.base.declarations import SEED
from afl_sim.experiment.settings import naming
from afl_sim.experiment.settings.config import Config, resolved, tagged

SEEDS = tagged(SEED)
_OF_METHOD = ("algorithm.name=", "algorithm.aggregator=")
_SETTING = r"([\w.]+)=([^,]*)"


@dataclasses.dataclass(frozen=True)
class Cell:
    """One run. Those with the same name and `tuned` differ only in their seeds."""

    name: str
    tuned: str
    config: Config
    is_derived: bool = False  # the name was made from settings, and is no text of the user's

    @functools.cached_property
    def used(self) -> Config:
        return resolved(self.config)

    @functools.cached_property
    def title(self) -> str:
        """The name, but where that is an algorithm's, all that makes up the method which ran."""
        method = naming.method(self.used)
        if self.name in ("", self.used.algorithm.name):
            return method
        if not self.is_derived:
            return f"{self.name} (ran {method})" if self.name in algorithms.__all__ else self.name
        parts = self.name.split(", ")
        titled = (f"algorithm.name={method}" if p.startswith(_OF_METHOD) else p for p in parts)
        return ", ".join(dict.fromkeys(titled))

    @property
    def shown(self) -> str:
        return label_of(self.title) if self.is_derived and self.name else self.title

    @property
    def varied(self) -> dict[str, str]:
        return settings_in(self.name) if self.is_derived else {}

    @property
    def seeds(self) -> tuple[int | None, ...]:
        return self.config.seed, self.config.data.seed, self.config.schedule.seed

    @property
    def folder(self) -> str:
        parts = [f"{k}={v}" for k, v in zip(SEEDS, self.seeds, strict=True) if v is not None]
        text = ",".join(filter(None, [self.name, self.tuned, *parts])).replace(", ", ",")
        plain = re.sub(r"^[.-]|[^\w.,=+-]", "_", text, flags=re.ASCII)[:120]
        # The digest keeps names apart that differ only in what was replaced or cut.
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        return plain if plain == text else f"{plain}-{digest}"


def settings_in(name: str) -> dict[str, str]:
    """The values in a name that was made from settings."""
    return dict(re.findall(_SETTING, name))


def label_of(name: str, *, keep_names: bool = False) -> str:
    """`algorithm.name=plain, client.steps=5` becomes `plain, steps=5`."""

    def shorten(match: re.Match[str]) -> str:
        setting = match[1].removesuffix(".name").rpartition(".")[2].replace("_", " ")
        value = match[2]
        is_word = value[:1].isalpha() and value.lower() not in ("true", "false", "none", "inf")
        return value if is_word and not keep_names else f"{setting}={value}"

    return re.sub(_SETTING, shorten, name)
