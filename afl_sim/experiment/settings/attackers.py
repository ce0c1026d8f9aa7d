"""From a config to an attack, and to the defaults that a defence takes from it."""

import math
from typing import Any

import numpy as np

from afl_sim.aggregators import robust
from afl_sim.aggregators.attacks import Attack
from afl_sim.base import errors
from afl_sim.base.declarations import trait
from afl_sim.base.seeding import Stream
from afl_sim.experiment.settings import methods
from afl_sim.experiment.settings.config import Config
from afl_sim.features.attacks import check_clients

_FRACTION = 0.2
_CERTAINTY = 0.9999  # for one buffer, and a run has many


def make(config: Config) -> Attack | None:
    """Also fills in the fraction, where `config` names no attackers."""
    own, count = config.attack, config.num_clients
    if own.name is None:
        return None
    clients = own.clients
    if clients is None:
        own.fraction = _FRACTION if own.fraction is None else own.fraction
        drawn = Stream.ATTACKERS.rng(config.seed).permutation(count)
        clients = np.sort(drawn[: math.floor(own.fraction * count + 0.5)]).tolist()
        if own.fraction and not clients:
            raise errors.ArgumentError("fraction", f"leaves no attacker among {count:,} clients.")
    attack = Attack(own.name, clients, own.strength)
    check_clients(attack, count)
    return attack


def defaults(config: Config, attack: Attack | None) -> dict[str, Any]:
    """Of the algorithm's settings. f is the most attackers that a buffer is likely to hold."""
    own, size = config.algorithm, config.schedule.buffer_size
    takes = {} if own.aggregator else methods.settings(own.name, own.methods)
    if not (attack and (count := len(attack.clients))):
        return {}
    found: dict[str, Any] = {"groups": min(2 * count + 1, config.num_clients)}
    is_sync = config.schedule.mode == "sync" and config.schedule.policy is None
    likely = count
    if not is_sync:  # then one attacker can take several places
        from scipy.stats import binom

        rate = count * config.attack.speed
        likely = max(
            1, int(binom.ppf(_CERTAINTY, size, rate / (rate + config.num_clients - count)))
        )
    most = robust.withstood(
        size, own.premix, trait(methods.find(own.name, own.methods), "spare", 1)
    )
    if most > 0:
        found["byzantine"] = min(likely, most)
        found["trim"] = (found["byzantine"] if own.byzantine is None else own.byzantine) / size
    return {name: value for name, value in found.items() if name in takes}
