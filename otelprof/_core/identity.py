"""Which process of which run a profile belongs to, and the OpenTelemetry resource that says so."""

import os
from collections.abc import Mapping

from msgspec import Struct, field

from otelprof._core import attributes as names
from otelprof._core.guard import warn_once
from otelprof._core.model import Attributes, Value
from otelprof._core.settings import parse_pairs
from otelprof._core.version import __version__


class Identity(Struct, frozen=True, kw_only=True):
    run_id: str = field(name="run_id")
    attempt: int = field(name="attempt", default=0)
    # Tells apart launches that reuse a run id. Ranks share traces only if they agree on it.
    launch: str = field(name="launch", default="")
    rank: int = field(name="rank", default=0)
    local_rank: int | None = field(name="local_rank", default=None)
    world_size: int | None = field(name="world_size", default=None)
    role: str | None = field(name="role", default=None)


def configured_resource(
    service_name: str | None, environ: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """The resource attributes that the user set, by argument or by the standard variables."""
    try:
        resource = parse_pairs(environ.get("OTEL_RESOURCE_ATTRIBUTES") or {})
    except ValueError as error:
        warn_once("resource", f"OTEL_RESOURCE_ATTRIBUTES is ignored: {error}")
        resource = {}
    if name := service_name or environ.get("OTEL_SERVICE_NAME", "").strip():
        resource["service.name"] = name
    return resource


def resource_of(identity: Identity, known: Mapping[str, Value]) -> Attributes:
    """A rank's resource. `known` holds `host.*`, `process.*` and what the user configured."""
    instance = known.get("service.instance.id", identity.run_id)
    resource: dict[str, Value | None] = {
        "service.name": "otelprof",
        "telemetry.distro.name": "otelprof",
        "telemetry.distro.version": __version__,
        **known,
        # Prometheus tells series apart by this, so even a configured one must differ by rank.
        "service.instance.id": f"{instance}-rank{identity.rank}",
        names.RUN_ID: identity.run_id,
        names.RUN_ATTEMPT: identity.attempt,
        names.RANK: identity.rank,
        names.LOCAL_RANK: identity.local_rank,
        names.WORLD_SIZE: identity.world_size,
        names.ROLE: identity.role,
    }
    return tuple((key, value) for key, value in resource.items() if value is not None)
