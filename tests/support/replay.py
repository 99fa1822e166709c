"""Sends one timeline as any rank of a large job, by the code that ships a real one."""

from otelprof._core.destination import resolve_destination
from otelprof._core.identity import Identity, resource_of
from otelprof._core.settings import Settings
from otelprof._otlp.delivery import Delivery
from otelprof._traces.encode import encode_requests
from otelprof._traces.fragments import map_timeline
from otelprof._traces.placement import Placement

DEFAULTS = Settings()


def identify(run_id, rank, world_size):
    """A rank's identity, and the resource that the Kubernetes job would give it."""
    node = rank // 8
    identity = Identity(run_id=run_id, rank=rank, local_rank=rank % 8, world_size=world_size)
    known = {
        "service.name": "train",
        "service.namespace": "research",
        "host.name": f"train-{node}",
        "process.pid": 100 + rank % 8,
        "k8s.namespace.name": "research",
        "k8s.job.name": run_id,
        "k8s.pod.name": f"train-{node}-x7k2p",
        "k8s.pod.uid": f"{node:08x}-0000-4000-8000-000000000000",
        "k8s.node.name": f"gpu-node-{node:04d}",
    }
    return identity, resource_of(identity, known)


def place(run_id, rank, world_size, max_trace_bytes=DEFAULTS.max_trace_bytes):
    identity, resource = identify(run_id, rank, world_size)
    return Placement(
        identity=identity,
        nonce=b"replay",
        ranks_per_trace=DEFAULTS.ranks_per_trace,
        max_trace_bytes=max_trace_bytes,
        ranks_in_group=DEFAULTS.ranks_per_trace,
        writes_root=rank % DEFAULTS.ranks_per_trace == 0,
        resource=resource,
    )


def delivery_to(endpoint):
    return Delivery(resolve_destination(Settings(endpoint=endpoint)), lambda _: None, 300)


def send(timeline, placement, delivery):
    """Deliver every span, and return the fragments that they came from."""
    fragments = list(map_timeline(timeline, placement))
    for request in encode_requests(placement.resource, fragments):
        result = delivery.send(request)
        assert result.sent == request.spans, result.problem
    return fragments
