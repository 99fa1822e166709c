"""A NaN ships its step, with no window: `python examples/jax_debug.py`."""

import jax
import jax.numpy as jnp

import otelprof.jax


@jax.jit
def loss_at(step: int) -> jax.Array:
    loss = jnp.sqrt(3.0 - step)
    otelprof.jax.debug_print("loss {loss}", loss=loss, otelprof_step=step)
    return loss


with otelprof.jax.profile(schedule=otelprof.schedule(wait=1000, warmup=1, active=2)) as prof:
    for step in range(5):
        loss_at(step)
        prof.step()
