"""How long a hook stays in place."""


class Lifetime:
    __slots__ = ("description", "holders")

    def __init__(self, description: str) -> None:
        self.description = description
        # It lasts while it has any.
        self.holders: set[object] = set()


PROFILER = Lifetime("a profiler runs")
PHASES = Lifetime("a profiler runs with `phases`")
LOOP = Lifetime("`otelprof run` or a trainer's callback runs")
RUN = Lifetime("`otelprof run` runs")
CHILD = Lifetime("a recorded process has started this one")
STEP_IN_BACKWARD = Lifetime("`otelprof run` has seen an optimizer step inside a backward pass")
# These three never end: results are read after a profiler stops, and a trainer can train again.
TRAINER_CALLBACK = Lifetime("the callback for Hugging Face's `Trainer` has been made")
TORCH_PROFILER = Lifetime("otelprof has made a torch profiler")
TRACE_HANDLER = Lifetime("`otlp_trace_handler` has been called")
JAX_PROFILER = Lifetime("a profiler or trace of `otelprof.jax` runs")
JAX_WINDOW = Lifetime("a JAX window is open")
FORKED_IN_JAX_WINDOW = Lifetime("the process was forked during a JAX window")
