"""What a hook is, and how one is put in place and taken out again."""

import functools
import importlib.machinery
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from otelprof._core.frames import uncounted
from otelprof._core.guard import guard, warn_once
from otelprof._hooks.after_import import after_import
from otelprof._hooks.lifetimes import Lifetime

_ABSENT = object()


@dataclass(frozen=True, eq=False)
class Hook:
    """One entry of a framework's inventory."""

    # `module:attribute.path`. The hook waits until the job imports that module.
    target: str
    # Given the target and the patch, returns the replacement, or the target to leave it as it is.
    wrapper: Callable[[Any, "Patch"], Any]
    # The hook is in place while any of these lasts.
    lifetimes: tuple[Lifetime, ...]
    purpose: str
    # The library's versions that are known to have the target. In others it may be missing.
    since: tuple[int, ...] = (0,)
    until: tuple[int, ...] = (sys.maxsize,)
    # The replacement keeps its own name and docstring.
    as_is: bool = False
    # Replace it in every module that has imported it by name, too.
    everywhere: bool = False
    applies: Callable[[Any], object] = lambda module: True

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def find(self, module: ModuleType) -> tuple[Any, str] | None:
        """The target's owner and its name there."""
        *path, name = self.target.partition(":")[2].split(".")
        owner: Any = module
        for part in path:
            owner = getattr(owner, part, None)
        return (owner, name) if owner is not None and hasattr(owner, name) else None

    def is_expected(self) -> bool:
        library = sys.modules.get(self.module.partition(".")[0])
        numbers = re.findall(r"\d+", str(getattr(library, "__version__", "")))
        return self.since <= (tuple(map(int, numbers[:2])) or (0,)) <= self.until


def instead(replacement: object) -> Callable[[Any, "Patch"], Any]:
    """A wrapper for a hook whose replacement does not need the target."""
    return lambda target, patch: replacement


class Patch:
    """One installation of a hook.

    A wrapper can outlive `undo`, inside someone else's later patch or under a name that they
    imported. It must then only call through, so it checks `active`.
    """

    def __init__(self, hook: Hook) -> None:
        self.active = True
        self.owner: Any = None
        self.name = ""
        self._hook = hook
        self._undos: list[Callable[[], object]] = []

    def install(self) -> None:
        if _was_removed(self._hook.module):
            self._report_missing()
        self.on_undo(after_import(self._hook.module, self._apply))

    def replace(self, owner: Any, name: str, value: object) -> None:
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

    def part(self) -> "Patch":
        """For changes that may have to be undone before the rest."""
        part = Patch(self._hook)
        self.on_undo(part.undo)
        return part

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undos.append(callback)

    def undo(self) -> None:
        self.active = False
        while self._undos:
            with guard(f"removing the hook on {self._hook.target}"):
                self._undos.pop()()

    def _apply(self, module: ModuleType) -> None:
        hook = self._hook
        # Each hook leans on a library's insides. One that no longer fits must not cost the rest.
        with guard(f"installing the hook on {hook.target}"):
            if not hook.applies(module):
                return
            if (place := hook.find(module)) is None:
                self._report_missing()
                return
            self.owner, self.name = place
            target = getattr(*place)
            value = hook.wrapper(target, self)
            if value is target or value is getattr(*place):
                return
            if not hook.as_is:
                value = functools.wraps(target)(uncounted(value))
            if hook.everywhere:
                _rebind(target, value)
                self.on_undo(lambda: _rebind(value, target))
            else:
                self.replace(*place, value)

    def _report_missing(self) -> None:
        hook = self._hook
        if hook.is_expected():
            warn_once(
                hook.target,
                f"{hook.target} was not found, so its hook is skipped ({hook.purpose}). "
                "A newer otelprof may fit this version",
            )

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


def _was_removed(module: str) -> bool:
    """Whether a loaded library has no such module. This imports nothing."""
    name, *rest = module.split(".")
    folders = getattr(sys.modules.get(name), "__path__", None)
    if module in sys.modules or not folders:
        return False
    for part in rest:
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            return True
        folders = list(spec.submodule_search_locations or ())
    return False


def _rebind(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Asking a lazy module for its `__dict__` would load it.
            namespace = object.__getattribute__(module, "__dict__")
            if id(old) in map(id, list(namespace.values())):
                for name, value in list(namespace.items()):
                    if value is old:
                        namespace[name] = new
