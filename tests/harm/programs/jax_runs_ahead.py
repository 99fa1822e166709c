"""A host that runs ahead donates its buffers, and no array outlives the job's use of it."""

import threading
import weakref

import jax
import jax.numpy as jnp


def update(w):
    w = jax.lax.fori_loop(0, 4, lambda _, w: jnp.tanh(w @ w), w)
    return w, w.sum()


def noisy(w):
    w, loss = update(w)
    jax.debug.callback(lambda loss: None, loss)
    return w, loss


w = jax.block_until_ready(jnp.eye(300) + 0.0)
for function in (update, noisy):
    step_of = jax.jit(function, donate_argnums=0)
    w, loss = jax.block_until_ready(step_of(w))
    buffer = w.unsafe_buffer_pointer()
    for step in range(10):
        given, dropped = w, weakref.ref(loss)
        w, loss = step_of(w)
        print(step, given.is_deleted(), dropped() is None)
        if step % 3 == 2:
            loss.delete()
        if function is update:
            print(sorted(array.shape for array in jax.live_arrays()))
    print(w.sum(), w.unsafe_buffer_pointer() == buffer, threading.active_count())
# It ends while the device is busy.
step_of = jax.jit(update)
for _ in range(5):
    w, loss = step_of(w)
