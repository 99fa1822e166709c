"""Attributes of XLA programs, JAX's debug callbacks and device-memory profiles."""

from otelprof._attributes import _define

HLO_MODULE = _define("otelprof.hlo.module", "XLA modules, ops, kernels", "Such as `jit_update`.")
HLO_OP = _define("otelprof.hlo.op", "XLA ops, kernels", "The HLO instruction's name.")
HLO_OPCODE = _define("otelprof.hlo.opcode", "XLA ops, kernels", "Such as `fusion` or `dot`.")
HLO_SCOPE = _define(
    "otelprof.hlo.scope", "XLA ops, kernels", "The framework's op, under its named scopes."
)
HLO_OUTPUT_SHAPES = _define(
    "otelprof.hlo.output.shapes", "XLA ops, kernels", "The results' shapes."
)
HLO_OUTPUT_DTYPES = _define("otelprof.hlo.output.dtypes", "XLA ops, kernels", "The results' types.")
NSYS_DOMAIN = _define("otelprof.nsys.domain", "ranges from Nsight Systems", "The NVTX domain.")

_PROFILE = "`device_memory_profile` events"
HEAP_BYTES = _define("otelprof.heap.bytes", _PROFILE, "Bytes in live buffers, on all devices.")
HEAP_BUFFERS = _define("otelprof.heap.buffers", _PROFILE, "The number of live buffers.")
HEAP_EXECUTABLE_BYTES = _define("otelprof.heap.executable_bytes", _PROFILE, "Bytes of programs.")
HEAP_DEVICES = _define("otelprof.heap.devices", _PROFILE, "The devices that hold buffers.")
HEAP_DEVICE_BYTES = _define("otelprof.heap.device_bytes", _PROFILE, "The bytes on each of them.")
HEAP_SITES = _define("otelprof.heap.sites", _PROFILE, "The 10 source lines that hold the most.")
HEAP_SITE_BYTES = _define("otelprof.heap.site_bytes", _PROFILE, "The bytes that each holds.")
