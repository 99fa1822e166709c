"""Which of an event's fields hold the values that an operator was called with.

Those can be the user's data, such as the token ids in `table[t]`.
"""

from typing import Any

POSITIONAL = "Concrete Inputs"
# torch writes each keyword argument as a field of its own, under whatever name the caller chose.
# So on an event that it recorded, only the fields that are known to describe the call are safe.
_DESCRIPTIVE = frozenset(
    {
        # Any operator.
        "Input Dims",
        "Input dims",
        "Input Strides",
        "Input type",
        "Call stack",
        "CallFrom",
        "Module Hierarchy",
        "Flops",
        "Backend",
        "External id",
        "Sequence number",
        "Fwd thread id",
        # A collective.
        "Collective name",
        "dtype",
        "In msg nelems",
        "Out msg nelems",
        "In split size",
        "Out split size",
        "Global rank start",
        "Global rank stride",
        "Group size",
        "Process Group ID",
        "Process Group Name",
        "Process Group Description",
        "Process Group Ranks",
        "Rank",
        "Src Rank",
        "Dst Rank",
        "Seq",
        "Comms Id",
        "Is asynchronized op",
        # A compiled kernel.
        "kernel_backend",
        "kernel_name",
        "kernel_file",
        "kernel_hash",
        "kernel_flop",
        "kernel_num_gb",
        "num_warps",
        "num_stages",
        "grid",
        "stream",
    }
)
# On every event that can have keyword arguments, even one with no other input.
CALL_ID = "Record function id"


def without_values(args: dict[str, Any], has_call_id: bool = False) -> dict[str, Any]:
    """`has_call_id` says that the event had a `CALL_ID`, which has been taken out of `args`."""
    if has_call_id or CALL_ID in args or POSITIONAL in args:
        return {key: value for key, value in args.items() if describes_call(key)}
    return args


def describes_call(field: str) -> bool:
    return field in _DESCRIPTIVE
