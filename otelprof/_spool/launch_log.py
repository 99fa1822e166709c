"""Counts the launches on this machine that nothing else tells apart."""

import os
from hashlib import blake2b
from pathlib import Path

from otelprof._core.guard import ignoring
from otelprof._spool import folder

_MAX_BYTES = 256 << 10


def count_earlier(root: Path, launch: object, rank: int, nonce: str) -> int:
    """Sign in, and return how many launches like this one came before.

    A rank that signs in for the second time begins the next launch. Appends need no lock.
    """
    path, key = root / folder.LAUNCH_LOG, blake2b(ascii(launch).encode(), digest_size=8).hexdigest()
    ours, lines = f"{key} {rank} {nonce}", []
    with ignoring(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(folder.open_file(path, flags), "wb", buffering=0) as file:
            file.write(f"{ours}\n".encode())
        data = folder.read_file(path)
        lines = [line for line in data.decode(errors="replace").split("\n") if line.startswith(key)]
        # Only between launches, whose ranks must all count alike.
        if len(data) > _MAX_BYTES and lines == [ours]:
            folder.write_file(path, f"{ours}\n".encode())
    count, present = 0, set[str]()
    for line in lines:
        if (who := line.rpartition(" ")[0]) in present:
            count, present = count + 1, set()
        present.add(who)
        if line == ours:
            break
    return count
