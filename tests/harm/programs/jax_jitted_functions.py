"""What `jit` and `pmap` return behaves as JAX's own, between steps that have no annotation."""

import copy
import functools
import inspect
import io
import pickle
import warnings
import weakref

import cloudpickle
import jax
import jax.extend
import jax.numpy as jnp
from jax import export, jit


@functools.partial(jit, static_argnames="self")
def scale(x, self=2):
    """Its docstring."""
    warnings.warn("while tracing", stacklevel=1)
    return x * self


@jax.pmap
def mapped(x):
    return x + 1


class Model:
    @functools.partial(jit, static_argnums=0)
    def update(self, w):
        return scale(w @ w) / 9


class WithoutOtelprof(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("otelprof"), module
        return super().find_class(module, name)


def reload(function, pickler):
    try:
        return WithoutOtelprof(io.BytesIO(pickler.dumps(function))).load()(w[:1]).sum()
    except Exception as error:
        return type(error)


model, w = Model(), jnp.eye(4) + 1
for step in range(10):
    w = model.update(w / w.max())
    print(step, w.sum(), Model.update._cache_size())

scale.note = "mine"
print(scale.__name__, scale.__doc__, scale.__module__, inspect.signature(scale), scale.note)
print(sorted(vars(scale)), dir(scale), repr(scale).split(" at ")[0], scale(w, self=3).sum())
print(isinstance(scale, jax.stages.Wrapped), isinstance(scale, type(jnp.clip)), callable(scale))
print(scale.eval_shape(w), scale.trace(w).jaxpr, scale.lower(w).compile()(w).sum())
print(jax.grad(lambda w: scale(w).sum())(w), jax.vmap(scale)(w), export.export(scale)(w).fun_name)
print(weakref.ref(scale)() is scale, copy.copy(scale)(w).sum(), functools.wraps(scale)(model).note)
print([reload(function, way) for function in (scale, mapped) for way in (pickle, cloudpickle)])
print(pickle.loads(pickle.dumps(jit)) is jit, inspect.signature(jit), mapped.__name__)
for equation in jax.make_jaxpr(lambda w: scale(w))(w).eqns:
    print(jax.extend.source_info_util.summarize(equation.source_info))
with jax.disable_jit():
    print(model.update(w).sum())
try:
    scale("text")
except TypeError as error:
    print(type(error))
