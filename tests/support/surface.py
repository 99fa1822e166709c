"""The documented surface, found with no private name.

`python -m tests.support.surface` prints it, to pin a release.
"""

import contextlib
import enum
import importlib
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import click

import otelprof
from tests.support.pins import REQUIRED, dump, unpack

_ROOT = Path(otelprof.__file__).resolve().parents[1]
_MODULES = ("", ".nvtx", ".torch", ".jax", ".lightning", ".transformers")
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").split(".")[0] == "otelprof"


def _parameters(path, function, skip=0):
    for position, item in enumerate(list(inspect.signature(function).parameters.values())[skip:]):
        if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            yield f"{path}({'*' if item.kind is item.VAR_POSITIONAL else '**'})", []
            continue
        facts = [] if item.kind is item.POSITIONAL_ONLY else ["by keyword"]
        name = item.name if facts else position
        if item.kind is not item.KEYWORD_ONLY:
            facts.append(f"position {position}")
        if item.default is item.empty:
            facts.append(REQUIRED)
        else:
            private = _is_ours(item.default)
            facts.append("has a default" if private else f"default {item.default!r}")
        yield f"{path}({name})", facts


def _members(path, kind):
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    for name in sorted({name for base in ours for name in vars(base)}):
        member = inspect.getattr_static(kind, name)
        if name in _PROTOCOLS:
            yield f"{path}.{name}", []
        elif not name.startswith("_") and inspect.isfunction(member):
            yield f"{path}.{name}", ["callable"]
            yield from _parameters(f"{path}.{name}", member, skip=1)
        elif not name.startswith("_"):
            yield f"{path}.{name}", ["settable"] if getattr(member, "fset", None) else []


def _module(name):
    module = importlib.import_module(name)
    for word in sorted({*module.__all__, *{"range", "__version__"}.intersection(vars(module))}):
        path, thing = f"{name}.{word}", getattr(module, word)
        yield path, ["callable"] * callable(thing) + ["in __all__"] * (word in module.__all__)
        # The signature of a name that is passed on goes by the framework's version.
        if not _is_ours(thing):
            continue
        if isinstance(thing, enum.EnumMeta):
            yield from ((f"{path}.{item.name}", [f"value {item.value}"]) for item in thing)
            continue
        yield from _parameters(path, thing)
        # Only its trainer calls a callback's methods.
        if inspect.isclass(thing) and word != "OtelprofCallback":
            yield from _members(path, thing)


def _commands():
    with (
        mock.patch.object(click.Group, "main", autospec=True, return_value=0) as main,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("otelprof", run_name="__main__")
    group = main.call_args.args[0]
    context = click.Context(group)
    names = group.list_commands(context)
    return {"otelprof": group} | {name: group.get_command(context, name) for name in names}


def _command_line():
    for name, command in _commands().items():
        yield name, []
        arguments = [item for item in command.params if isinstance(item, click.Argument)]
        for item in command.params:
            info = item.to_info_dict()
            facts = ["a switch" if info.get("is_flag") else "takes a value"]
            facts += ["many"] * (item.multiple or item.nargs < 0)
            facts += [f"choice {choice}" for choice in info["type"].get("choices", ())]
            facts.append(REQUIRED if item.required else f"default {info['default']!r}")
            words = [*item.opts, *item.secondary_opts]
            if item in arguments:
                words = [f"<{arguments.index(item)}>"]
            yield from ((f"{name} {word}", facts) for word in words)


def _rows(page):
    """The reference pages are generated from the code, and test_docs.py keeps them current."""
    for line in (_ROOT / "docs" / page).read_text().splitlines():
        if line.startswith("| `"):
            yield [cell.strip().replace("`", "") for cell in line.split("|")[1:]]


def _refusal(**settings):
    try:
        otelprof.profile(**settings)
    except (TypeError, ValueError) as error:
        return str(error)
    return ""


def _settings():
    flags = {item.opts[0]: item for item in _commands()["run"].params}
    for name, default, *_ in _rows("settings.md"):
        flag, variable = f"--{name.replace('_', '-')}", f"OTELPROF_{name.upper()}"
        facts = [f"default {default or None}"] + ["keyword"] * (not _refusal(**{name: None}))
        with mock.patch.dict(os.environ, {variable: "?"}):
            # Any text is a good name or path, so for those the flag's help must do.
            told = _refusal() + (flags[flag].help if flag in flags else "")
        yield name, facts + [variable] * (variable in told) + [flag] * (flag in flags)


def _attributes():
    return ((name, []) for name, *_ in _rows("attributes.md"))


def _metrics():
    for name, in_prometheus, kind, labels, *_ in _rows("metrics.md"):
        yield name, [in_prometheus, kind, *(f"by {by}" for by in labels.split(", ") if by)]


def _alerts():
    rules = (_ROOT / "deploy/prometheus/alerts.yaml").read_text()
    return ((name, []) for name in re.findall(r"- alert: (\S+)", rules))


def _keys(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}", [] if item is None else [type(item).__name__]
            yield from _keys(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)


def _report():
    with tempfile.TemporaryDirectory() as folder:
        unpack("otlp-v1.tar.gz", folder)
        words = ["run.jsonl", "sent.jsonl", "--json", "--by-shape", "--baseline", "sent.jsonl"]
        command = [sys.executable, "-m", "otelprof", "report", *words]
        printed = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    return _keys("report", json.loads(printed))


SECTIONS = {
    **{f"otelprof{name}": partial(_module, f"otelprof{name}") for name in _MODULES},
    "commands": _command_line,
    "settings": _settings,
    "attributes": _attributes,
    "metrics": _metrics,
    "alerts": _alerts,
    "report": _report,
}


def surface(section):
    found = {}
    for path, facts in SECTIONS[section]():
        found[path] = list(dict.fromkeys([*found.get(path, ()), *facts]))
    return found


if __name__ == "__main__":
    print(dump({section: surface(section) for section in SECTIONS}))
