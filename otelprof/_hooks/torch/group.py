"""torch.distributed's default process group."""

from typing import Any

import torch.distributed as dist

from otelprof._hooks.patching import Patch
from otelprof._record.current import current
from otelprof._record.membership import Group


def follow_default(update: Any, patch: Patch) -> Any:
    def update_and_tell(group: Any) -> None:
        update(group)
        if group is not None and patch.active:
            current.joined_group()

    return update_and_tell


def find_group() -> Group | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    store = dist.distributed_c10d._get_default_store()
    return Group(
        dist.get_rank(),
        dist.get_world_size(),
        lambda key, expected, value: store.compare_set(key, expected, value).decode(),
        lambda key: store.add(key, 1),
    )
