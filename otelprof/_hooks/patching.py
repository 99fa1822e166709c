"""Replaces attributes of other people's modules and classes, and puts them back."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from otelprof._core.frames import uncounted
from otelprof._core.guard import guard
from otelprof._hooks.after_import import after_import

_ABSENT = object()


class Patches:
    """Changes that are undone together.

    A wrapper can outlive `undo`, inside someone else's later patch or under a name that they
    imported. It must then only call through, so it checks `active`.
    """

    def __init__(self) -> None:
        self.active = True
        self._undos: list[Callable[[], object]] = []

    def wrap(self, owner: object, name: str, wrapper_of: Callable[[Any], Any]) -> None:
        """Replace the function `owner.name` with `wrapper_of(function)`, if there is one."""
        function = getattr(owner, name, None)
        if function is not None:
            wrapper = functools.wraps(function)(uncounted(wrapper_of(function)))
            self.replace(owner, name, wrapper)

    def replace(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if isinstance(owner, ModuleType):
            self._pickle_as(value, owner, name)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # Someone has patched over ours, and restoring would undo theirs.
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(restore)

    def _pickle_as(self, value: Any, module: ModuleType, name: str) -> None:
        """Functions and classes are pickled by name, which must hold where otelprof is absent."""
        if not isinstance(value, FunctionType | type):
            return
        own = value.__module__, value.__qualname__
        if (
            own[0].startswith("otelprof")
            or getattr(sys.modules.get(own[0]), own[1], None) is not value
        ):
            value.__module__, value.__qualname__ = module.__name__, name

            def restore() -> None:
                value.__module__, value.__qualname__ = own

            self.on_undo(restore)

    def when_imported(self, module: str, patch: Callable[[Any], None]) -> None:
        """Patch a module now if it is loaded, or else as soon as the job imports it."""
        self.on_undo(after_import(module, patch))

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undos.append(callback)

    def undo(self) -> None:
        self.active = False
        while self._undos:
            with guard("removing a hook"):
                self._undos.pop()()
