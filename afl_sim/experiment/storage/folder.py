"""The files of a run folder, each written so that a kill at any moment does no harm.

`summary.json` has the `status` and its `reason`, the last row, with validation `best_round` and its
scores, with `stop.time` the row of `version_0`, the newest `checkpoint`, counts of skips,
`warnings`, and `wall_seconds` over all invocations. `clients.json` has the `columns` of
`Run.by_client`, the `arrivals` at which they hold, and for the 40 largest clients a `jackknife`
and the test rows of the `rarer` of two classes.
"""

import contextlib
import json
import logging
import math
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

from afl_sim.base import errors, locks, tables
from afl_sim.experiment.checkpointing import checkpoints
from afl_sim.experiment.storage.description import Description
from afl_sim.experiment.storage.migrations import migrated

_LOCK, _PARTIAL = ".lock", ".partial"


class Folder:
    def __init__(self, path: tables.Path) -> None:
        self.path = pathlib.Path(path).expanduser()
        self.checkpoints, self.metrics = self.path / "checkpoints", self.path / "metrics.jsonl"

    def description(self) -> Description | None:
        """`config.json`, or None if the folder is free for a new run."""
        file = self.path / "config.json"
        with errors.reading(self.path, "a run folder"):
            names = {p.name for p in self.path.iterdir()} if self.path.exists() else set()
        if not names - {_LOCK, _PARTIAL}:
            return None
        with errors.reading(file, "the config of a run"):
            description = json.loads(file.read_bytes()) if file.name in names else {}
            if "format_version" not in description:
                raise errors.InputError(
                    f"{self.path} is not empty and holds no run of afl_sim. Use another `workdir`."
                )
            checkpoints.check_format(description, file)
            for key in ("config_file", "before_resolving", "contents", "versions"):
                description[key]
            return migrated(description, self.path)

    def summary(self) -> dict[str, Any] | None:
        """`summary.json`. A resume writes it anew, so a damaged one counts as none."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            summary = dict(json.loads((self.path / "summary.json").read_bytes()))
            if summary.keys() >= {"status", "wall_seconds"}:
                return summary
        return None

    def read_json(self, name: str) -> dict[str, Any] | None:
        with errors.reading(file := self.path / name, "JSON"):
            return dict(json.loads(file.read_bytes())) if file.exists() else None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder. The system releases the lock when its process dies."""
        with contextlib.ExitStack() as stack:
            with self.writing():
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(locks.locked(self.path / _LOCK, wait=False))
                except BlockingIOError:
                    raise errors.InputError(f"{self.path} is in use by another process.") from None
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except errors.InputError:
            raise
        except (OSError, ValueError) as error:  # Orbax reports a full disk as a ValueError
            cause = getattr(error, "strerror", None) or str(error).partition(" [")[0]
            raise errors.InputError(
                f"Cannot write to {self.path}: {cause:.300}. Any earlier checkpoint is intact."
            ) from error

    def write(self, name: str, content: bytes) -> None:
        """Replaces a file at once, unless it already has that content."""
        file, partial = self.path / name, self.path / _PARTIAL
        with self.writing():
            if not (file.exists() and file.read_bytes() == content):
                partial.write_bytes(content)
                checkpoints.sync(partial)
                partial.replace(file)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, to_json(content, indent=2))

    def append_row(self, row: dict[str, Any]) -> None:
        with self.writing(), self.metrics.open("ab") as file:
            file.write(to_json(row))

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Copies the package's messages to `log.txt`."""
        logger, handler = logging.getLogger("afl_sim"), _LogFile(self.path / "log.txt", delay=True)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        # The file wants every message, and the program's own handlers only those that it asked for.
        onward = logging.Handler(logger.getEffectiveLevel())
        onward.emit = logging.root.handle  # type: ignore[method-assign]
        level, handlers, propagate = logger.level, logger.handlers, logger.propagate
        logger.handlers, logger.propagate = [*handlers, handler] + [onward] * propagate, False
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)
            with contextlib.suppress(OSError):
                handler.close()

    def discard(self, keep_folder: bool) -> None:
        """Removes a run that failed before its first step."""
        for name in ("config.json", "inputs.json", "metrics.jsonl", "log.txt", _LOCK, _PARTIAL):
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.path / "tensorboard", ignore_errors=True)
        if not keep_folder:
            with contextlib.suppress(OSError):
                self.path.rmdir()


class _LogFile(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the write that matters."""


def to_json(content: Any, indent: int | None = None) -> bytes:
    """A line of strict JSON, in which a number that is not finite is null."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(content), indent=indent).encode() + b"\n"
