"""Locks on files, which the system releases when their process dies."""

import contextlib
import errno
import fcntl
import logging
import pathlib
from collections.abc import Iterator

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def locked(path: pathlib.Path, *, wait: bool) -> Iterator[None]:
    """Raises `BlockingIOError` if another process has the lock, unless it is to `wait`."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            # A marker file in its place would outlive a killed run, and block the resume.
            advice = "start one process at a time on it"
            _log.warning("The file system of %s has no locks: %s.", path.parent, advice)
        yield
