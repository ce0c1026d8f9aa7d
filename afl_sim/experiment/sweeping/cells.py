"""One run of a sweep, and its names."""

import dataclasses
import hashlib
import re

from afl_sim.experiment.settings.config import Config, resolved

SEEDS = ("seed", "data.seed", "schedule.seed")
_SETTING = r"([\w.]+)=([^,]*)"


@dataclasses.dataclass(frozen=True)
class Cell:
    """One run. Those with the same name and `tuned` differ only in their seeds."""

    name: str
    tuned: str
    config: Config
    label: str = ""  # for readers, where the name was made from settings

    @property
    def title(self) -> str:
        return self.name or str(resolved(self.config).algorithm.name)

    @property
    def shown(self) -> str:
        return self.label or self.title

    @property
    def folder(self) -> str:
        seeds = self.config.seed, self.config.data.seed, self.config.schedule.seed
        parts = [f"{k}={v}" for k, v in zip(SEEDS, seeds, strict=True) if v is not None]
        text = ",".join(filter(None, [self.name, self.tuned, *parts])).replace(", ", ",")
        plain = re.sub(r"^[.-]|[^\w.,=+-]", "_", text, flags=re.ASCII)[:120]
        # The digest keeps names apart that differ only in what was replaced or cut.
        return (
            plain if plain == text else f"{plain}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        )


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
