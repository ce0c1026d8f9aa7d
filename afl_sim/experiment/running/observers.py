"""Those who watch a run: the progress display and TensorBoard."""

import contextlib
import json
import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator

import tqdm

from afl_sim.base import errors
from afl_sim.core import Row
from afl_sim.experiment.running.summaries import figure
from afl_sim.experiment.storage.folder import Folder
from afl_sim.simulation import State

_log = logging.getLogger(__name__)
_LINE_SECONDS = 10.0


class Progress:
    """A bar on a terminal, and otherwise a plain line now and then."""

    def __init__(self, state: State, rounds: int | None, shown: bool) -> None:
        self._bar = tqdm.tqdm(
            total=rounds,
            initial=state.version,
            desc="round",
            bar_format="{desc} {n}/{total} {bar} {remaining} left{postfix}" if rounds else None,
            disable=not (shown and sys.stderr.isatty()),
            leave=False,
        )
        self._score, self._due = "", 0.0
        self._since: tuple[float, int] | None = None

    def update(self, state: State, row: Row | None) -> None:
        now = time.monotonic()
        self._since = self._since or (now, state.arrivals)  # leaves out the compilation
        if row:
            name = "accuracy" if "test_accuracy" in row else "loss"
            self._score = f", {name} {figure(row[f'test_{name}'])}"
        if now < self._due or not state.version or now == self._since[0]:
            return
        rate = (state.arrivals - self._since[1]) / (now - self._since[0])
        text = f"time {state.time:.5g}{self._score}, {rate:,.1f} updates/s"
        if self._bar.disable:
            _log.info("round %d, %s", state.version, text)
        else:
            self._bar.n = state.version
            self._bar.set_postfix_str(text)
        self._due = now + (_LINE_SECONDS if self._bar.disable else 0.1)

    def close(self) -> None:
        self._bar.close()


@contextlib.contextmanager
def tensorboard(folder: Folder) -> Iterator[Callable[[Row], None]]:
    """Writes scalars by round. It starts anew from the stored rows, so that none is doubled."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise errors.InputError("tensorboard needs: pip install '.[tensorboard]'") from None
    shutil.rmtree(directory := folder.path.absolute() / "tensorboard", ignore_errors=True)
    with SummaryWriter(str(directory), flush_secs=10) as writer:

        def write(row: Row) -> None:
            for name, value in row.items():
                if name != "round" and isinstance(value, int | float):
                    writer.add_scalar(name, value, row["round"])

        for line in folder.metrics.read_bytes().splitlines():
            write(json.loads(line))
        yield write
