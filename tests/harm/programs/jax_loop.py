"""Donation, debug prints, a trace of the job's own, and pickles of JAX's names."""

import io
import pickle
import tempfile

import cloudpickle
import jax
from jax.debug import print as debug_print
from jax.profiler import StepTraceAnnotation, TraceAnnotation, annotate_function


@annotate_function
def update(x):
    debug_print("{}", x.sum(), ordered=True)
    with TraceAnnotation("inside"):
        return x @ x / 4


compiled, x = jax.jit(update, donate_argnums=0), jax.numpy.eye(4) + 1
for step in range(10):
    with StepTraceAnnotation("train", step_num=step):
        x = compiled(x)
        if step == 6:
            with tempfile.TemporaryDirectory() as folder, jax.profiler.trace(folder):
                (x + 1).block_until_ready()
    jax.effects_barrier()


class WithoutOtelprof(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("otelprof"), module
        return super().find_class(module, name)


for function in (update, annotate_function):
    print(WithoutOtelprof(io.BytesIO(cloudpickle.dumps(function))).load().__name__)
