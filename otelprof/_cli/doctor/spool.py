"""Whether the spool's folder is usable and lasting, and what is in it."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from otelprof._cli.doctor.line import Check, Fact, Line
from otelprof._core.errors import InputError
from otelprof._core.settings import Settings
from otelprof._spool import folder, locks
from otelprof._spool.documents import read_manifest, read_status, spools_in

_MAX_LISTED = 10
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "container", "APPTAINER_CONTAINER", "ENROOT_PID")
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "cifs", "ceph", "beegfs", "wekafs")


class Mount(NamedTuple):
    point: Path
    file_system: str


def describe_spool(settings: Settings, environ: Mapping[str, str]) -> Iterator[Line]:
    """Only looks: it makes and changes nothing."""
    root = folder.spool_root(settings)
    yield Fact("folder", str(root))
    existing = next(path for path in (root, *root.parents) if os.path.lexists(path))
    if flaw := _flaw(settings, root, existing):
        yield Check("problem", f"{flaw}; set OTELPROF_SPOOL_DIR to a folder on a local disk")
        return
    free = shutil.disk_usage(existing).free
    yield Fact("free space", f"{free / 1e6:,.0f} MB")
    if free < settings.max_spool_bytes:
        yield Check("warning", "the disk would fill before one spool reaches max_spool_bytes")
    in_container = any(map(os.path.exists, _CONTAINER_FILES)) or any(
        map(environ.get, _CONTAINER_VARIABLES)
    )
    yield from judge_mount(mount_of(existing.resolve(), _mount_table()), in_container)
    if settings.shipper == "external":
        command = shlex.join(["otelprof", "watch", str(root)])
        yield Check("note", f"the job starts no shipper, so this must be running: {command}")
    yield from _describe_spools(spools_in(root))


def _flaw(settings: Settings, root: Path, existing: Path) -> str | None:
    if not os.path.isdir(existing):
        return f"{existing} is not a folder"
    is_default = existing == root and not settings.spool_dir
    if is_default and (root.is_symlink() or root.lstat().st_uid != os.geteuid()):
        return f"{root} is a link or belongs to another user"
    return None if os.access(existing, os.W_OK | os.X_OK) else f"{existing} is not writable"


def _mount_table() -> str:
    try:
        return Path("/proc/self/mounts").read_text(errors="replace")
    except OSError:
        return ""


def mount_of(path: Path, table: str) -> Mount:
    found = Mount(Path("/"), "")
    for fields in (line.split(" ") for line in table.splitlines()):
        if len(fields) > 2:
            point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[1]))
            if path.is_relative_to(point) and point.is_relative_to(found.point):
                found = Mount(point, fields[2])
    return found


def judge_mount(mount: Mount, in_container: bool) -> Iterator[Check]:
    on_root = mount.point == Path("/")
    if on_root and (in_container or mount.file_system == "overlay"):
        yield Check(
            "warning",
            "the spool is in the container's own file system and will not outlive the container; "
            "put OTELPROF_SPOOL_DIR on a volume, and run otelprof watch on it in a sidecar",
        )
    elif mount.file_system == "tmpfs":
        lasting = ", and will not outlive the container unless that is a volume" * in_container
        yield Check("warning", f"the spool is in memory (tmpfs), so it uses RAM{lasting}")
    elif mount.file_system in _NETWORK_FILE_SYSTEMS:
        yield Check(
            "warning",
            f"the spool is on a network file system ({mount.file_system}), whose stalls would "
            "reach the job; set OTELPROF_SPOOL_DIR to a folder on a local disk",
        )


def _describe_spools(spools: list[Path]) -> Iterator[Line]:
    size = sum(map(_size, spools))
    yield Fact("spools", f"{len(spools):,} ({size / 1e6:,.1f} MB)" if spools else "none")
    checks = sorted(map(_judge_spool, spools), key=lambda check: check.level == "ok")
    yield from checks[:_MAX_LISTED]
    if len(spools) > _MAX_LISTED:
        yield Check("note", f"and {len(spools) - _MAX_LISTED:,} more")


def _size(spool: Path) -> int:
    return sum(folder.file_sizes(spool).values())


def _judge_spool(spool: Path) -> Check:
    try:
        read_manifest(spool)
        alive = locks.is_held(spool / folder.JOB_LOCK)
        shipping = locks.is_held(spool / folder.SHIPPER_LOCK)
    except (InputError, OSError) as error:
        return Check("warning", str(error))
    status = read_status(spool)
    counts = status.counts
    said = f"{counts.sent:,} spans sent, {counts.spooled:,} waiting"
    if counts.rejected or counts.dropped:
        said += f", {counts.rejected:,} rejected, {counts.dropped:,} dropped"
    if not alive and not shipping:
        # With no shipper to count them, its counts can be behind what it holds.
        command = shlex.join(["otelprof", "send", str(spool)])
        size = f"{_size(spool) / 1e6:,.1f} MB"
        return Check("warning", f"a job that has ended left {size}; send it with: {command}")
    state = "running" if alive else "ended"
    trouble = status.problem or (None if shipping else "no shipper is working on it")
    text = f"{spool.name}: {state}, {said}"
    return Check("warning", f"{text}; {trouble}") if trouble else Check("ok", text)
