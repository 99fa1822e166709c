"""Which collective a kernel, or a range around one, stands for."""

import re

_LIBRARY = re.compile(r"(?:void )?(?:nccl|rccl|msccl|gloo:|c10d::)")
_COLLECTIVE = re.compile(
    "allreduce|allgather|alltoall|reducescatter|broadcast|sendrecv|barrier|reduce|gather|scatter"
    "|send|recv"
)


def collective_name(name: str) -> str | None:
    if not _LIBRARY.match(name):
        return None
    function = name.partition("(")[0].lower().replace("_", "")
    if found := _COLLECTIVE.search(function):
        return found[0]
    # RCCL runs every collective in one generic kernel.
    return "unknown" if "kernel" in function else None
