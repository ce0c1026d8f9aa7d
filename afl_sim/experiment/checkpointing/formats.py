"""The run folder's format version."""

import pathlib
from typing import Any

from afl_sim.base import errors

FORMAT_VERSION = 3


def check_format(record: dict[str, Any], path: pathlib.Path) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise errors.InputError(
            f"{path} has the format version {record['format_version']}, and this afl_sim reads up "
            f"to {FORMAT_VERSION}. Upgrade afl_sim to open it."
        )
