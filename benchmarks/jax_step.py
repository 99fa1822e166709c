"""What `otelprof run` adds to a JAX step with no window.

One job alternates between the function that `jax.jit` gives it and JAX's own, which the hooks do
not see. The figures are processor time of all threads, as medians over the rounds.
"""

import json
import subprocess
import sys
import time
from statistics import median

from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings

_ROUNDS, _ROUND_S = 30, 0.25
# A name, the width of the layers, and their number.
_MODELS = (("a tiny step", 8, 2), ("a step with 200 arrays", 8, 200), ("a long step", 640, 4))


def job(width: int, layers: int) -> None:
    import jax
    import jax.numpy as jnp

    def train(params, x):
        def loss(params):
            y = x
            for w in params[:4]:
                y = jnp.tanh(y @ w)
            return y.mean()

        value, grads = jax.value_and_grad(loss)(params)
        return [w - grad for w, grad in zip(params, grads, strict=True)], value

    ours, plain = (make(train, donate_argnums=0) for make in (jax.jit, jax.jit.__wrapped__))
    params = [jnp.eye(width) for _ in range(layers)]
    batches = [jnp.ones((width // 2, width)) for _ in range(2)]

    def processor_us(step) -> float:
        nonlocal params
        steps, end, began = 0, time.monotonic() + _ROUND_S, time.process_time()
        while time.monotonic() < end:
            params, value = step(params, batches[steps % 2])
            value.block_until_ready()
            steps += 1
        return (time.process_time() - began) / steps * 1e6

    rounds = [(processor_us(ours), processor_us(plain)) for _ in range(_ROUNDS)][2:]
    plain_us = median(theirs for _, theirs in rounds)
    print(json.dumps([median(mine / theirs for mine, theirs in rounds) * plain_us, plain_us]))


def measure():
    run = [sys.executable, "-m", "otelprof", "run", "--wait", str(10**9), "-m", __spec__.name]
    with surroundings():
        for name, *size in _MODELS:
            done = subprocess.run([*run, *map(str, size)], stdout=subprocess.PIPE, check=True)
            yield Result(f"JAX, {name}", *json.loads(done.stdout), "µs")


if __name__ == "__main__":
    sys.exit(job(*map(int, sys.argv[1:])) if sys.argv[1:] else show(measure()))
