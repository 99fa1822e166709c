"""What `otelprof send` shows: progress while it works, and trace ids and counts at the end."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from otelprof._cli.send.inputs import Account, Trace

if TYPE_CHECKING:
    from rich.progress import Progress

# Tempo files a span under the time it arrived, once the two differ by more than this.
_OLD_S = 120
_SHOWN_REFUSALS = 5


class Terminal:
    """Messages and, where someone is watching, a progress bar. Both go to standard error."""

    def __init__(self) -> None:
        self._progress: Progress | None = None

    def say(self, message: str) -> None:
        line = f"otelprof: {plain(message)}"
        if self._progress:
            self._progress.console.out(line, highlight=False)
        else:
            click.echo(line, err=True)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        self.close()
        if not sys.stderr.isatty():
            return
        from rich import progress
        from rich.console import Console

        self._progress = progress.Progress(
            progress.TextColumn(stage),
            progress.BarColumn(),
            progress.TextColumn("{task.completed:,} " + unit),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._progress.add_task(stage, total=total)
        self._progress.start()

    def advance(self, amount: int) -> None:
        if self._progress:
            self._progress.advance(self._progress.task_ids[0], amount)

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None


def plain(text: str) -> str:
    """One line with no escape codes, whatever a file is called or holds."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable(line: str) -> str:
    """With escapes for what standard output's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def summary(account: Account, target: str | None) -> Iterator[str]:
    """With no `target`, the spans were discarded."""
    counts = account.counts
    if counts.sent and target is not None:
        yield from _trace_ids(account)
    spooled = {trace_id for pairs in account.spool_traces.values() for _, trace_id in pairs}
    traces = len(account.traces.keys() | spooled) if counts.sent else 0
    line = f"{'Discarded' if target is None else 'Sent'} {_count(counts.sent, 'span')}"
    line += f" in {_count(traces, 'trace')}" if traces and not counts.spooled else ""
    others = (
        (counts.folded, "folded into their parents"),
        (counts.dropped, "dropped"),
        (counts.rejected, "rejected"),
        (counts.spooled, "not sent"),
    )
    line += ", because the exporter is none" if target is None else f" to {plain(target)}"
    yield "; ".join([line, *(f"{n:,} {what}" for n, what in others if n)]) + "."


def _trace_ids(account: Account) -> Iterator[str]:
    runs: dict[tuple[str, int], list[Trace]] = {}
    for trace in account.traces.values():
        runs.setdefault((trace.first.run_id, trace.first.attempt), []).append(trace)
    for (run_id, attempt), traces in runs.items():
        run = f"Run {run_id}" + (f", attempt {attempt}" if attempt else "")
        yield plain(f"{run}, from {_files(list(account.sources[run_id, attempt]))}")
        for trace in sorted(traces, key=lambda t: (t.first.step is None, t.first.step or 0)):
            first = trace.first
            ranks = f"rank {first.rank}" if trace.ranks == 1 else f"{trace.ranks} ranks"
            folded = f", {trace.folded:,} folded" if trace.folded else ""
            counts = _count(trace.spans, "span") + folded
            yield f"  {first.trace_id.hex()}  {_step(first.step)}, {ranks}: {counts}"
    for path, pairs in account.spool_traces.items():
        if pairs:
            yield f"Spool {plain(str(path))}"
        for step, trace_id in dict.fromkeys(pairs):
            yield f"  {trace_id.hex()}  {_step(step)}"


def warnings(account: Account, shifted: bool, to_file: bool) -> Iterator[str]:
    """Each gives the consequence and the remedy."""
    if account.over_budget:
        yield (
            "some traces pass --max-trace-bytes, which is too small even for their step and rank "
            "spans; raise it, or lower --ranks-per-trace"
        )
    if account.counts.sent and any(t.folded for t in account.traces.values()):
        stepless = any(t.folded and t.first.step is None for t in account.traces.values())
        yield (
            "minor spans were folded to fit --max-trace-bytes, and totals still count them; "
            "0 sends every span"
            + (", and --step-range NAME splits a profile that has no steps" if stepless else "")
        )
    if account.counts.sent and account.traces and not shifted:
        age_s = time.time() - min(t.first.start_ns for t in account.traces.values()) / 1e9
        if age_s > _OLD_S:
            yield (
                f"these spans are up to {_age(age_s)} old, and backends hide old spans from "
                "search; look them up by trace id, or send them again with --shift-to-now"
            )
    for problem, spans in account.refusals.most_common(_SHOWN_REFUSALS):
        yield f"{_count(spans, 'span')} rejected: {problem}"
    for spool in account.kept_spools[:_SHOWN_REFUSALS]:
        yield f"{spool} stays, with the rejected spans; send it again once the cause is mended"
    if account.failure:
        rest = f", and {_count(account.untried, 'more input')} not tried" if account.untried else ""
        yield (
            f"gave up: {account.failure}; {_count(account.counts.spooled, 'span')} not sent{rest}. "
            "It is safe to run the command again"
            + ("" if to_file else ", and `otelprof doctor` checks the connection")
        )


def _files(paths: list[Path]) -> str:
    if len(paths) == 1:
        return str(paths[0])
    folders = {path.parent for path in paths}
    where = f"in {folders.pop()}" if len(folders) == 1 else f"such as {paths[0]}"
    return f"{len(paths):,} files {where}"


def _step(number: int | None) -> str:
    return "outside any step" if number is None else f"step {number}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _age(seconds: float) -> str:
    units = (("year", 31_557_600), ("day", 86_400), ("hour", 3600), ("minute", 60))
    name, length = next(unit for unit in units if seconds >= 2 * unit[1])
    return _count(int(seconds // length), name)
