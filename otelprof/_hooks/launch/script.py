"""Runs a script or a module in this process, as `python` itself would."""

import builtins
import importlib.machinery
import io
import marshal
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.util import MAGIC_NUMBER
from types import CodeType, ModuleType, TracebackType
from typing import Any

from otelprof._core.errors import UsageError
from otelprof._core.frames import call_as_outermost, without_our_frames
from otelprof._core.imports import hide_clashing_modules, set_script_folder

_PYC_HEADER_BYTES = 16

# Runs the script. Its argument is called last thing before the script's first line.
Runner = Callable[[Callable[[], None]], None]


def prepare_module(name: str, arguments: Sequence[str]) -> Runner:
    def run(on_ready: Callable[[], None]) -> None:
        _become_main(["-m", *arguments], os.getcwd())
        on_ready()
        _enter(runpy._run_module_as_main, name)  # type: ignore[attr-defined]

    return run


def prepare_script(path: str, arguments: Sequence[str]) -> Runner:
    """`path` is a source or compiled file, or a folder or archive with a `__main__.py`."""
    whole_path = os.path.join(os.getcwd(), path)

    def run_folder(on_ready: Callable[[], None]) -> None:
        _become_main([path, *arguments], None)
        sys.path.insert(0, whole_path)
        set_script_folder(whole_path)
        on_ready()
        _enter(runpy._run_module_as_main, "__main__", False)  # type: ignore[attr-defined]

    if pkgutil.get_importer(whole_path) is not None:
        return run_folder
    content = _read(path, whole_path)

    def run_file(on_ready: Callable[[], None]) -> None:
        main = _become_main([path, *arguments], os.path.dirname(os.path.realpath(whole_path)))
        main.update(__file__=whole_path, __cached__=None)
        code: CodeType
        if content.startswith(MAGIC_NUMBER):
            main["__loader__"] = importlib.machinery.SourcelessFileLoader("__main__", whole_path)
            code = marshal.loads(content[_PYC_HEADER_BYTES:])
        else:
            main["__loader__"] = importlib.machinery.SourceFileLoader("__main__", whole_path)
            code = compile(content, whole_path, "exec", dont_inherit=True)
        on_ready()
        _enter(exec, code, main)

    return run_file


def _enter(run: Callable[..., object], *args: object) -> None:
    hide_clashing_modules()
    call_as_outermost(run, *args)


def _read(path: str, whole_path: str) -> bytes:
    try:
        with io.open_code(whole_path) as file:
            content = file.read()
    except OSError as error:
        problem = f"cannot open {path!r}: {error.strerror}"
    else:
        if not content.startswith(b"\x7fELF"):
            return content
        problem = f"{path!r} is a program, not a Python script"
    name = os.path.basename(path)
    if name.startswith("python"):
        problem += ". Leave out the interpreter: otelprof run train.py"
    elif name == "torchrun":
        problem += ". The launcher goes first: torchrun ... -m otelprof run train.py"
    raise UsageError(problem)


# Our own `__main__` is still running, so it must stay alive once it has lost its name.
_replaced: list[ModuleType] = []


def _become_main(argv: list[str], first_path: str | None) -> dict[str, Any]:
    sys.argv[:] = argv
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[:1] = [] if first_path is None else [first_path]
        set_script_folder(first_path)
    main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    # `multiprocessing` notes the main module on import, to unpickle its children's objects.
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    return vars(main)


def hide_our_frames(error: BaseException) -> None:
    """Make the traceback that the interpreter is about to print the one that `python` would."""
    first = without_our_frames(error.__traceback__)
    show = sys.excepthook

    def show_from_script(
        kind: type[BaseException], value: BaseException, traceback: TracebackType | None
    ) -> None:
        sys.excepthook = show
        if value is error:
            value.__traceback__ = sys.last_traceback = traceback = first
            _hide_in_causes(value)
        show(kind, value, traceback)

    sys.excepthook = show_from_script


def _hide_in_causes(error: BaseException) -> None:
    seen = {id(error)}
    while (cause := error.__cause__ or error.__context__) is not None and id(cause) not in seen:
        seen.add(id(cause))
        cause.__traceback__, error = without_our_frames(cause.__traceback__), cause
