"""Where a rank's spans go: the ids of its traces, and the share that `sharing` gave it."""

from hashlib import blake2b

from msgspec import Struct, field

from otelprof._core.identity import Identity
from otelprof._core.limits import Limits, read_limits
from otelprof._core.model import Attributes


class Placement(Struct, kw_only=True):
    identity: Identity
    # Which of the process's profilers this is.
    profiler: int = 0
    # Sets this rank's span ids apart from those of any other recording.
    nonce: bytes
    ranks_per_trace: int
    # Zero means no limit.
    max_trace_bytes: int
    # How many ranks share each trace, and so its bytes.
    ranks_in_group: int
    # Whether this rank writes `step` spans: for all its steps, or for these (number, lap) pairs.
    writes_root: bool | frozenset[tuple[int, int]]
    # (trace id, span id) pairs, put on each root.
    links: tuple[tuple[bytes, bytes], ...] = ()
    # What the spans will be sent under. Without it, the budget keeps room for a large one.
    resource: Attributes | None = None
    # Added to every time.
    shift_ns: int = 0
    limits: Limits = field(default_factory=read_limits)

    def trace_id(self, step: int | None, lap: int = 0) -> bytes:
        """The id of a step's trace, or of this rank's own trace of work outside any step."""
        who = self.identity
        run = (who.run_id, who.attempt, who.launch, self.profiler)
        if step is None:
            return _digest(16, (*run, "outside", who.rank, self.nonce))
        return _digest(16, (*run, who.rank // self.ranks_per_trace, step, lap))

    def rank_span_id(self, trace_id: bytes) -> bytes:
        """The rank's other spans count up from this, as little-endian numbers."""
        digest = _digest(8, (trace_id, self.identity.rank, self.nonce))
        # With the top bits 01, counting up neither wraps round nor meets zero.
        return digest[:7] + bytes([digest[7] & 0x3F | 0x40])

    def writes_root_of(self, step: int, lap: int) -> bool:
        if isinstance(self.writes_root, bool):
            return self.writes_root
        return (step, lap) in self.writes_root


def root_span_id(trace_id: bytes) -> bytes:
    return _digest(8, (trace_id,))


def _digest(size: int, parts: tuple[str | int | bytes, ...]) -> bytes:
    # Unlike `repr`, `ascii` does not depend on the interpreter's version of Unicode.
    return blake2b(ascii(parts).encode(), digest_size=size).digest()
