"""torch.distributed's default process group."""

import torch.distributed as dist

from otelprof._record.membership import Group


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
