"""Keeps our imports and the script's apart, where its folder has a `random.py` or the like.

This module is imported before any other of ours, so it needs only what Python starts with.
"""

import os
import sys

PACKAGE_HOME = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
_LIBRARIES = sys.stdlib_module_names | {"click", "msgspec", "typing_extensions"}

# What we loaded under a name that the script's folder has too. The job sees these nowhere.
_hidden: dict[str, object] = {}
_loaded_by_us: set[str] = set()


def script_folder() -> str | None:
    """The script's folder, or with `-m` or `-c` the current one: Python puts it on the path."""
    return _folder


def set_script_folder(folder: str | None) -> None:
    global _folder, _clashing
    _folder, _clashing = folder, _clashing_names(folder)


def _first_on_path() -> str | None:
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return None
    main = sys.modules.get("__main__")
    script: str | None = getattr(main, "__file__", None)
    if script is not None and getattr(main, "__spec__", None) is None:
        return os.path.dirname(os.path.realpath(script))
    try:
        return os.getcwd()
    except OSError:
        return None


def _clashing_names(folder: str | None) -> set[str]:
    if folder is None or not os.access(folder, os.R_OK) or not os.path.isdir(folder):
        return set()
    names = {name.removesuffix(".py") for name in os.listdir(folder)} & _LIBRARIES
    files = {name: (f"{name}.py", f"{name}/__init__.py") for name in names}
    return {
        name
        for name in names - set(sys.builtin_module_names)
        if any(os.path.isfile(os.path.join(folder, file)) for file in files[name])
    }


_folder = _first_on_path()
_clashing = _clashing_names(_folder)


def _take_modules(names: set[str]) -> dict[str, object]:
    taken = [name for name in list(sys.modules) if name.partition(".")[0] in names]
    return {name: sys.modules.pop(name) for name in taken}


def hide_clashing_modules() -> None:
    """Let the script import its own modules of the names that we have loaded."""
    _hidden.update(_take_modules(_clashing & _loaded_by_us))


class libraries_first:
    """Imports in this block find libraries, and never the script's files of the same names."""

    def __enter__(self) -> None:
        self._path = sys.path
        self._scripts: dict[str, object] = {}
        if _clashing:
            self._scripts = _take_modules(set(filter(_is_the_scripts, _clashing)))
            sys.modules.update(_hidden)  # type: ignore[arg-type]
            sys.path = sorted(sys.path, key=lambda entry: os.path.abspath(entry) == _folder)
        self._before = set(sys.modules) - _hidden.keys()

    def __exit__(self, *failure: object) -> None:
        _loaded_by_us.update(set(sys.modules) - self._before)
        if sys.path is not self._path:
            sys.path = self._path
            hide_clashing_modules()
            sys.modules.update(self._scripts)  # type: ignore[arg-type]


def _is_the_scripts(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return file.startswith((f"{_folder}/{name}.py", f"{_folder}/{name}/"))
