"""One self-contained page. Its script only ever sets text, and its policy allows nothing else."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from otelprof._core.errors import UsageError
from otelprof._report.document import JudgedRun
from otelprof._report.excerpts import Excerpts
from otelprof._report.page_data import run_page

_SCRIPTS = ("common.js", "findings.js", "heatmap.js", "breakdown.js", "timeline.js", "main.js")


def _asset(name: str) -> str:
    return (files(__package__) / "page" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def render_page(runs: Sequence[JudgedRun], excerpts: Excerpts, problems: Sequence[str]) -> str:
    data = {"runs": [run_page(run, excerpts, len(runs)) for run in runs], "problems": problems}
    style, script = _asset("report.css"), "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("report.html")).substitute(
        policy=f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'",
        style=style,
        script=script,
        # With no `<` in it, nothing in the data can end its element.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )


def check_target(path: str) -> None:
    """Fail before the work is done, not after."""
    if path == "-":
        raise UsageError("standard output is for the report, so the page needs a file's name")
    if os.path.isdir(path) or not path:
        raise UsageError(f"cannot write {path or '.'}: it is a folder")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise UsageError(f"cannot write {path}: its folder does not exist")


def write_page(
    path: Path, runs: Sequence[JudgedRun], excerpts: Excerpts, problems: Sequence[str]
) -> None:
    page = render_page(runs, excerpts, problems)
    try:
        path.write_text(page, encoding="utf-8", newline="\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
