"""Whether the installed frameworks still have everything that otelprof hooks."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator

from otelprof._cli.doctor.line import Check, Line
from otelprof._hooks import inventory
from otelprof._hooks.patching import Hook


def check_hooks() -> Iterator[Line]:
    for name in filter(_is_installed, inventory.FRAMEWORKS):
        try:
            importlib.import_module(name)
        except Exception as error:
            yield Check("warning", f"{name} cannot be imported: {error}")
    for library, hooks in inventory.hooks_by_library().items():
        found = {hook: _is_found(hook) for hook in hooks if _is_installed(hook.module)}
        version = getattr(sys.modules.get(library), "__version__", "")
        title = f"{library} {version}".strip()
        yield Check("ok", f"{title}: {sum(found.values())} of {len(found)} hooks fit")
        for hook in (hook for hook, fits in found.items() if not fits):
            text = f"{hook.target} was not found, so its hook is skipped ({hook.purpose})"
            yield Check("warning" if hook.is_expected() else "note", text)


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def _is_found(hook: Hook) -> bool:
    try:
        module = importlib.import_module(hook.module)
    except Exception:
        return False
    return not hook.applies(module) or hook.find(module) is not None
