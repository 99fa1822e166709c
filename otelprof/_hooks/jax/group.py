"""`jax.distributed`'s processes. Nothing here starts the backend."""

from collections.abc import Callable
from typing import Any

from jax._src import distributed

from otelprof._hooks.patching import Patch
from otelprof._record.current import current
from otelprof._record.membership import Group

_READ_TIMEOUT_MS = 1500


def announce(initialize: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    def initialize_and_join(*args: Any, **kwargs: Any) -> Any:
        result = initialize(*args, **kwargs)
        if patch.active:
            current.joined_group()
        return result

    return initialize_and_join


def find_group() -> Group | None:
    state = distributed.global_state
    client = state.client
    if client is None:
        return None

    def set_if_absent(key: str, expected: str, value: str) -> str:
        try:
            client.key_value_set(key, value)
        except RuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
            return str(client.blocking_key_value_get(key, _READ_TIMEOUT_MS))
        return value

    # The store ends with its launch, so no value is ever an earlier attempt's.
    return Group(state.process_id, state.num_processes, set_if_absent)
