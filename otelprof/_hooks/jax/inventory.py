"""Every hook on JAX."""

import functools

from otelprof._hooks.jax import (
    allocator,
    annotations,
    calls,
    compiles,
    debug,
    dispatches,
    group,
    memory,
    probes,
    steps,
    windows,
)
from otelprof._hooks.lifetimes import (
    FORKED_IN_JAX_WINDOW,
    JAX_PROFILER,
    JAX_WINDOW,
    PHASES,
    PROFILER,
    RUN,
)
from otelprof._hooks.patching import Hook, instead

_XLA = "jax._src.lib:_profiler"
# The newest version that the tests have run on. For a target that older ones may lack.
_TESTED = (0, 10)


def _ours(target: str, replacement: object, purpose: str, since: tuple[int, ...] = (0,)) -> Hook:
    """An unmodified script gets the function that `otelprof.jax` has by that name."""
    return Hook(target, instead(replacement), (RUN,), purpose, since=since, as_is=True)


HOOKS = (
    Hook("jax:local_devices", allocator.sample_each_step, (PHASES,), "samples devices' memory"),
    *(
        Hook(f"jax.monitoring:{name}", compiles.listen, (PHASES,), "times compiling", since=_TESTED)
        for name in compiles.LISTENERS
    ),
    Hook(
        "jax._src.interpreters.mlir:lower_jaxpr_to_module",
        compiles.compare_arguments,
        (PHASES,),
        "says which shapes changed",
    ),
    *(
        Hook(target, calls.watch_results, (RUN,), "sees top-level calls")
        for target in ("jax:jit", "jax:pmap")
    ),
    Hook(
        "jax.experimental.pjit:pjit",
        calls.watch_results,
        (RUN,),
        "sees top-level calls",
        until=(0, 6),
        applies=lambda module: "pjit" in vars(module),  # Where it is deprecated, to ask warns.
    ),
    Hook("jax.stages:Compiled.__call__", calls.watch_compiled, (RUN,), "sees top-level calls"),
    Hook("jax.distributed:initialize", group.announce, (PROFILER, RUN), "joins the processes"),
    Hook("jax:devices", steps.follow_steps, (RUN,), "times steps and counts their batches"),
    Hook("jax:live_arrays", probes.hide_probes, (PROFILER,), "hides the results that we follow"),
    Hook(
        "jax._src.interpreters.pxla:ExecuteReplicated.__call__",
        dispatches.follow_runs,
        (PROFILER,),
        "ties debug events to their steps",
    ),
    Hook(
        "jax.profiler:StepTraceAnnotation.__init__",
        annotations.follow_stock_steps,
        (RUN, JAX_PROFILER),
        "finds steps",
    ),
    _ours("jax.profiler:TraceAnnotation", annotations.TraceAnnotation, "records ranges"),
    _ours("jax.profiler:annotate_function", annotations.annotate_function, "records ranges"),
    _ours("jax.profiler:device_memory_profile", memory.device_memory_profile, "records memory"),
    _ours(
        "jax.profiler:save_device_memory_profile",
        memory.save_device_memory_profile,
        "records memory",
    ),
    _ours("jax.debug:callback", debug.debug_callback, "records debug events"),
    _ours("jax.debug:print", debug.debug_print, "records debug events"),
    _ours(
        "jax.debug:log",
        functools.partial(debug.debug_print, _use_logging=True),
        "records debug events",
        since=_TESTED,
    ),
    Hook(
        f"{_XLA}.ProfilerSession",
        windows.give_way,
        (JAX_WINDOW,),
        "gives way to the job's own profiler",
        as_is=True,
    ),
    *(
        Hook(
            f"jax._src.profiler:TraceAnnotation.{name}",
            windows.describe_keywords,
            (JAX_WINDOW, FORKED_IN_JAX_WINDOW),
            "keeps XLA from waiting for an annotation's arrays",
        )
        for name in ("__init__", "set_metadata")
    ),
    *(
        Hook(
            f"jax._src.profiler:TraceAnnotation.{name}",
            instead(replacement),
            (FORKED_IN_JAX_WINDOW,),
            "stops a forked child's recording",
            as_is=True,
        )
        for name, replacement in (("__enter__", lambda it: it), ("__exit__", lambda *_: None))
    ),
)
