"""What makes it unsafe to trace a GPU's kernels, in any framework."""

import os

# Nsight Systems and Nsight Compute set these for the process that they launch.
_NSIGHT_VARIABLES = (
    "CUDA_INJECTION64_PATH",
    "NSYS_PROFILING_SESSION_ID",
    "NV_NSIGHT_INJECTION_PORT_BASE",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
)


def other_tool() -> str | None:
    for name in _NSIGHT_VARIABLES:
        if os.environ.get(name):
            return (
                f"The job runs under Nsight or a tool like it ({name} is set), and CUPTI serves "
                "only one. Send that tool's export with `otelprof send`"
            )
    return None
