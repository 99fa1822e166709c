"""What surrounds the job: its host and process, and the trace that it runs inside."""

import os
import platform
import re
import resource
import socket
import sys

from otelprof._core.guard import ignoring
from otelprof._core.identity import configured_resource
from otelprof._core.settings import Settings
from otelprof._record.values import text
from otelprof._spool.records import Memory

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}(-.*)?")
# The names under which the downward API's values are usually passed.
_KUBERNETES_VARIABLES = {
    "k8s.pod.name": "POD_NAME",
    "k8s.pod.uid": "POD_UID",
    "k8s.namespace.name": "POD_NAMESPACE",
    "k8s.node.name": "NODE_NAME",
}


def _kubernetes() -> dict[str, str]:
    found = {}
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        for attribute, variable in _KUBERNETES_VARIABLES.items():
            if value := os.environ.get(f"K8S_{variable}") or os.environ.get(variable):
                found[attribute] = value
    return found


def process_resource(settings: Settings) -> dict[str, str | int]:
    described = {
        "host.name": socket.gethostname(),
        "process.executable.name": os.path.basename(sys.executable),
        "process.runtime.name": sys.implementation.name,
        "process.runtime.version": platform.python_version(),
        **_kubernetes(),
        **configured_resource(settings.service_name),
    }
    return {"process.pid": os.getpid()} | {
        text(key): text(value) for key, value in described.items()
    }


def resident_bytes() -> int:
    """Zero where it is not known. Only Linux tells it."""
    with ignoring(OSError, IndexError, ValueError), open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * resource.getpagesize()
    return 0


def process_memory() -> Memory | None:
    """The resident size, which is a CPU job's device memory."""
    if not (resident := resident_bytes()):
        return None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Memory("cpu", resident, resident, max(peak, resident))


def surrounding_spans() -> tuple[tuple[bytes, bytes], ...]:
    """The ids of the current OpenTelemetry span and of `TRACEPARENT`."""
    found = []
    # A job that never imported the API has no current span, and is spared the import.
    if api := sys.modules.get("opentelemetry.trace"):
        span = api.get_current_span().get_span_context()
        found.append((span.trace_id.to_bytes(16, "big"), span.span_id.to_bytes(8, "big")))
    if match := _TRACEPARENT.fullmatch(os.environ.get("TRACEPARENT", "").strip()):
        found.append((bytes.fromhex(match[1]), bytes.fromhex(match[2])))
    return tuple(ids for ids in dict.fromkeys(found) if any(ids[0]) and any(ids[1]))
