"""Names for a list of configs, from what tells them apart."""

import itertools
from collections.abc import Sequence
from typing import Any

from afl_sim.experiment.settings.build import assemble
from afl_sim.experiment.settings.config import Config, assign, clone, resolved, settings, validate
from afl_sim.experiment.settings.reuse import Reuse
from afl_sim.experiment.storage import computations
from afl_sim.experiment.storage.description import as_json, objects_among
from afl_sim.experiment.sweeping.cells import SEEDS


def differences(configs: Sequence[Config]) -> list[str]:
    """For each config, the settings other than seeds in which the list is not uniform.

    A Python object goes by its name. Configs that share all names, and yet compute something else,
    are numbered in their order.
    """
    for config in configs:
        validate(config)
    given, values = [as_json(c) for c in configs], [as_json(resolved(c)) for c in configs]
    unnamed = (*SEEDS, "algorithm.methods")  # which algorithm.name tells apart
    paths = [path for path in dict.fromkeys(itertools.chain(*values)) if path not in unnamed]

    def differs(path: str, rows: list[dict[str, Any]]) -> bool:
        return any(row.get(path) != rows[0].get(path) for row in rows)

    def text(value: Any) -> str:
        return value["python"] if isinstance(value, dict) else str(value)

    varied = [path for path in paths if differs(path, given) and differs(path, values)]
    names = [", ".join(f"{path}={text(row.get(path))}" for path in varied) for row in values]
    for name in set(names):
        places = [place for place, other in enumerate(names) if other == name]
        numbers = _numbers([configs[place] for place in places])
        for place, number in zip(places, numbers, strict=True) if max(numbers) > 1 else ():
            names[place] = ", ".join(filter(None, [name, f"code={number}"]))
    return names


def _numbers(configs: list[Config]) -> list[int]:
    """From 1 on, and equal for those whose Python objects compute the same."""
    objects = objects_among(as_json(resolved(configs[0])))
    identities = [tuple(id(settings(config)[path]) for path in objects) for config in configs]
    if len(distinct := dict(zip(identities, configs, strict=True))) == 1:
        return [1] * len(configs)
    reuse, digests, first = Reuse(), {}, dict[str, Any]()
    for identity, config in distinct.items():
        config = clone(config)
        for path in SEEDS:
            assign(config, path, settings(configs[0])[path])
        found = computations.digest_all(assemble(config, reuse).simulation, objects, first)
        digests[identity], first = repr(found), first or found
    order = list(dict.fromkeys(digests.values()))
    return [1 + order.index(digests[identity]) for identity in identities]
