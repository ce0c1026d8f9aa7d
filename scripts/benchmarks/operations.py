"""Where a stock model's job spends its time, on one core: operations.py MODEL."""

import collections
import os
import pathlib
import re
import sys
import tempfile

import jax
import stock

KINDS = {"dot|ynn": "matrix products", "copy|transpose|concat|pad|slice|gather": "moving data"}
ENCLOSING = ("while", "cond", "call")


def main(name: str) -> None:
    sim = stock.simulation(name)
    state = sim.init()
    sim.client_step(state)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            sim.client_step(state)
        profile = jax.profiler.ProfileData.from_file(
            str(*pathlib.Path(folder).rglob("*.xplane.pb"))
        )
    kinds, operations = collections.Counter(), collections.Counter()
    for event in (own for plane in profile.planes for line in plane.lines for own in line.events):
        if "hlo_op" in dict(event.stats) and not event.name.startswith(ENCLOSING):
            kind = next(
                (own for words, own in KINDS.items() if re.search(words, event.name)), "other"
            )
            kinds[kind] += event.duration_ns
            operations[event.name] += event.duration_ns
    for title, time in [*kinds.most_common(), *operations.most_common(20)]:
        print(f"{time / kinds.total():6.1%} {time / 1e6:8.1f} ms  {title}")


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # before XLA starts its threads
    main(*sys.argv[1:])
