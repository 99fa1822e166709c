"""Where a new interpreter that the job has started enters otelprof."""

from otelprof._core.guard import guard
from otelprof._core.imports import libraries_first

with libraries_first():
    import pickle

    from otelprof._hooks import inventory
    from otelprof._hooks.launch import job
    from otelprof._hooks.lifetimes import CHILD, LOOP
    from otelprof._record.current import current


def adopt(handed: str) -> None:
    """Only hooks are installed. Recording waits for a sign of training."""
    with guard("following a child process"), libraries_first():
        current.membership.parent, orders, in_loop = pickle.loads(bytes.fromhex(handed))
        if orders is not None:
            job.follow(orders)
            current.dormant = True
        inventory.hold(adopt, CHILD, *((LOOP,) if in_loop else ()))
