"""From a config to an attack, and to the defaults that a defence takes from it."""

import math
from typing import Any

import numpy as np

from afl_sim.aggregators import robust
from afl_sim.aggregators.attacks import Attack
from afl_sim.base import errors
from afl_sim.base.declarations import trait
from afl_sim.base.seeding import Stream
from afl_sim.data.dataset import Notes
from afl_sim.experiment.settings import methods
from afl_sim.experiment.settings.config import Config
from afl_sim.features.attacks import check_clients

_FRACTION = 0.2
_CERTAINTY = 0.9999  # for one buffer, and a run has many


def make_attack(config: Config, notes: Notes) -> Attack | None:
    """Also fills in the fraction, where `config` names no attackers, and the defence's settings."""
    given, count = config.attack, config.num_clients
    if given.name is None:
        return None
    clients = given.clients
    if clients is None:
        given.fraction = _FRACTION if given.fraction is None else given.fraction
        drawn = Stream.ATTACKERS.rng(config.seed).permutation(count)
        clients = np.sort(drawn[: math.floor(given.fraction * count + 0.5)]).tolist()
        if given.fraction and not clients:
            raise errors.ArgumentError("fraction", f"leaves no attacker among {count:,} clients.")
    attack = Attack(given.name, clients, given.strength)
    check_clients(attack, count)
    for name, value in _defence(config, len(attack.clients)).items():
        if getattr(config.algorithm, name) is None:
            setattr(config.algorithm, name, value)
            notes.add(f"algorithm.{name} is {value:g}, which follows from the attack.")
    return attack


def _defence(config: Config, attackers: int) -> dict[str, Any]:
    """Defaults of the rule's settings. f is the most attackers that a buffer is likely to hold."""
    rule, size = config.algorithm, config.schedule.buffer_size
    if not attackers or rule.aggregator:
        return {}
    found: dict[str, Any] = {"groups": min(2 * attackers + 1, config.num_clients)}
    is_sync = config.schedule.mode == "sync" and config.schedule.policy is None
    likely = attackers
    if not is_sync:  # then one attacker can take several places
        from scipy.stats import binom

        rate = attackers * config.attack.speed
        share = rate / (rate + config.num_clients - attackers)
        likely = max(1, int(binom.ppf(_CERTAINTY, size, share)))
    spare = trait(methods.find(rule.name, rule.methods), "spare", 1)
    if (most := robust.withstood(size, rule.premix, spare)) > 0:
        found["byzantine"] = min(likely, most)
        found["trim"] = (found["byzantine"] if rule.byzantine is None else rule.byzantine) / size
    takes = methods.settings(rule.name, rule.methods)
    return {name: value for name, value in found.items() if name in takes}
