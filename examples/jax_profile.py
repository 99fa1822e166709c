"""JAX's profiler on a schedule: `python examples/jax_profile.py`."""

import jax
import jax.numpy as jnp

import otelprof.jax as profiler  # was: from jax import profiler


@jax.jit
def update(weights: jax.Array) -> jax.Array:
    return weights - 0.01 * jax.grad(lambda w: jnp.tanh(w @ w).sum())(weights)


weights = jnp.eye(128)
with profiler.profile(schedule=profiler.schedule(wait=2, warmup=1, active=2, repeat=1)):
    for step in range(8):
        with profiler.StepTraceAnnotation("train", step_num=step):
            with profiler.TraceAnnotation("update", size=128):
                weights = update(weights)
            weights.block_until_ready()
