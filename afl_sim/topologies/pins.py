"""A state remembers who is linked to whom, since its arrivals' times may not show that."""

import zlib

from afl_sim.base import errors
from afl_sim.core import Counter, Spec, State


def pinned(spec: Spec, linked: list[list[int]]) -> Spec:
    digest = zlib.crc32(repr(linked).encode())

    def adopt(state: State) -> State:
        if state.ledger.counts.get("topology") != digest:
            problem = "has another topology. To go on from its model, use sim.init(state.params)."
            raise errors.ArgumentError("state", problem)
        return spec.adopt(state)

    counter = Counter(digest, lambda same, events: same)
    return spec.plus(counters={"topology": counter}).replace(adopt=adopt)
