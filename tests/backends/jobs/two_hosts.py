"""One of two JAX processes. Arguments: the coordinator's address, and this process's number."""

import sys

import jax

import otelprof.jax

address, number = sys.argv[1], int(sys.argv[2])
with otelprof.jax.profile(schedule=otelprof.schedule(wait=1, warmup=1, active=2, repeat=1)):
    jax.distributed.initialize(address, 2, number, coordinator_bind_address=address)
    square = jax.jit(lambda x: x @ x)
    for step in range(5):
        with otelprof.jax.StepTraceAnnotation("train", step_num=step):
            square(jax.numpy.ones((32, 32))).block_until_ready()
