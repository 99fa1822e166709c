"""From the part of a step that grew to its likely cause, and what to do about that."""

from otelprof._core.step_record import BETWEEN, OPERATORS, OTHER

COMPUTE_PARTS = ("forward", "backward", "optimizer", OPERATORS)

_CAUSES = {
    "data": "data",
    "collective": "communication",
    "gc": "gc",
    "compile": "recompilation",
    "checkpoint": "checkpoint",
    OTHER: "unknown",
    BETWEEN: "unknown",
}

_WORDS = {
    "data": "waiting for data",
    "compute": "slow compute",
    "communication": "communication",
    "gc": "garbage collection",
    "recompilation": "recompilation",
    "larger_inputs": "larger inputs",
    "checkpoint": "saving a checkpoint",
    "unknown": "work outside any phase or range",
}

ADVICE = {
    "data": "Check the loader's workers, its storage and the CPU that is left for it.",
    "compute": "Check the device's clocks, and what else runs on the host. If this rank has "
    "different work by design, give it a role.",
    "communication": "Check the network, and whether more data was exchanged than usual.",
    "gc": "Call gc.freeze() after start-up, or collect by hand at the same step on every rank.",
    "recompilation": "Pad or bucket the inputs, or mark their varying dimensions as dynamic. "
    "TORCH_LOGS=recompiles or JAX_EXPLAIN_CACHE_MISSES=1 says what changed.",
    "larger_inputs": "The host is not at fault: balance the batches between ranks.",
    "checkpoint": "Save less often, or asynchronously.",
    "unknown": "Put otelprof.range around the rest of the loop to see where the time goes.",
}


def cause_of(part: str) -> str:
    return _CAUSES.get(part, "compute")


def cause_in_words(cause: str) -> str:
    return _WORDS[cause]


def place_in_words(part: str) -> str:
    if part == BETWEEN:
        return "between steps"
    return "outside any phase" if part == OTHER else f"in {part}"
