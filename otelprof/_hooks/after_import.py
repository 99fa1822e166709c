"""Calls back once the job has imported a module, without importing it for the job."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from otelprof._core.guard import guard

_Callback = Callable[[Any], None]
_waiting: dict[str, list[_Callback]] = {}


class _Finder:
    """Hands out the other finders' own specs, with a loader that tells us when it is done."""

    def __init__(self) -> None:
        # Another hook of this kind asks every finder in its turn, and so asks us again.
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            for finder in list(sys.meta_path):
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    with guard(f"watching for {name}"):
                        _follow(spec.loader, name)
                    return spec
        finally:
            self._asking.discard(name)
        return None


_finder = _Finder()


def _follow(loader: Any, name: str) -> None:
    execute = getattr(loader, "exec_module", None)
    if execute is None:
        return

    def execute_and_tell(module: ModuleType) -> None:
        if module.__name__ != name:  # An archive's modules share one loader.
            execute(module)
            return
        loader.exec_module = execute
        execute(module)
        _tell_all(name)

    loader.exec_module = execute_and_tell


class _LoadingSpec(ModuleSpec):
    """For a module that was half run when we came, as when its own `import torch` brought us."""

    def __setattr__(self, attribute: str, value: object) -> None:
        super().__setattr__(attribute, value)
        # The import system sets this when the module has run, or has failed and been removed.
        if attribute == "_initializing" and not value:
            super().__setattr__("__class__", ModuleSpec)
            if self.name in sys.modules:
                _tell_all(self.name)


def _tell_all(name: str) -> None:
    for callback in _waiting.pop(name, []):
        _call(callback, name)


def _call(callback: _Callback, name: str) -> None:
    with guard(f"attaching to {name}"):
        callback(sys.modules[name])


def after_import(name: str, callback: _Callback) -> Callable[[], None]:
    """Call back with the module, at once if it is loaded. Returns what cancels the wait."""
    module = sys.modules.get(name)
    spec: Any = getattr(module, "__spec__", None)
    is_loading = type(spec) in (ModuleSpec, _LoadingSpec) and getattr(spec, "_initializing", False)
    if module is not None and not is_loading:
        _call(callback, name)
    else:
        if is_loading:
            spec.__class__ = _LoadingSpec
        _waiting.setdefault(name, []).append(callback)
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)

    def cancel() -> None:
        if callback in _waiting.get(name, ()):
            _waiting[name].remove(callback)
            if not _waiting[name]:
                del _waiting[name]
        if not _waiting and _finder in sys.meta_path:
            # A new list, as another thread's import may be halfway through this one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not _finder]

    return cancel
