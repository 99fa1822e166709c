"""The spools in a folder."""

import os
from pathlib import Path

from msgspec import Struct, field

from otelprof._core.errors import InputError
from otelprof._spool import folder, locks
from otelprof._spool.counts import SpanCounts
from otelprof._spool.documents import read_manifest, read_status


class SpoolInfo(Struct):
    path: Path
    alive: bool = False
    shipping: bool = False
    bytes: int = 0
    counts: SpanCounts = field(default_factory=SpanCounts)
    problem: str | None = None
    # False if it is foreign, damaged or of a newer format. Such a spool is left alone.
    readable: bool = False


def spools_in(root: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(root))
    except OSError:
        return []
    paths = (root / name for name in names if name.startswith(folder.SPOOL_PREFIX))
    return [path for path in paths if os.path.lexists(path / folder.MANIFEST)]


def _inspect(path: Path) -> SpoolInfo:
    try:
        read_manifest(path)
        alive = locks.is_held(path / folder.JOB_LOCK)
        shipping = locks.is_held(path / folder.SHIPPER_LOCK)
    except (InputError, OSError) as error:
        return SpoolInfo(path, problem=str(error))
    status = read_status(path)
    size = sum(folder.file_sizes(path).values())
    return SpoolInfo(path, alive, shipping, size, status.counts, status.problem, readable=True)


def survey(root: Path) -> list[SpoolInfo]:
    return [_inspect(path) for path in spools_in(root)]
