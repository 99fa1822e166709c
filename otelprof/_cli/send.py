"""`otelprof send`: saved profiles and left-over spools, to a receiver or a file."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click

from otelprof._cli.options import DELIVERY, given, is_same_file, setting_options
from otelprof._cli.send_output import Terminal, printable, summary, warnings
from otelprof._cli.sending import Sending
from otelprof._destination import resolve_destination
from otelprof._errors import UsageError
from otelprof._read.discover import Found, find_profiles, holds_profile
from otelprof._settings import Settings, resolve_settings
from otelprof._ship.courier import Courier, open_courier, open_file_courier
from otelprof._ship.patience import Patience


@click.command("send")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help="Write OTLP JSON lines here instead; - is stdout.")
@click.option("--shift-to-now", is_flag=True, help="Move each run in time so that it ends now.")
@click.option("--step-range", metavar="NAME", help="The range that marks steps where none is.")
@click.option(
    "--retry-timeout-s",
    type=click.FloatRange(min=0),
    default=15.0,
    help="Give up on a receiver that has failed for this long. [default: 15]",
)
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    help="How many files to convert at once. [default: one a core, up to 8]",
)
@setting_options(*DELIVERY, "run_id", "service_name", "role", "max_trace_bytes", "ranks_per_trace")
@setting_options("record_values")
def command(
    paths: Sequence[str],
    out: str | None,
    shift_to_now: bool,
    step_range: str | None,
    retry_timeout_s: float,
    jobs: int | None,
    **flags: object,
) -> int:
    """Send saved profiles as traces.

    A PATH is a torch or Chrome trace, an XPlane, an Nsight Systems SQLite export, a JAX memory
    profile, a left-over spool, or a folder of them.
    """
    if out is not None and (clash := given(flags).keys() & set(DELIVERY)):
        raise UsageError(f"--out writes a file, so it cannot go with --{min(clash)}")
    settings = resolve_settings(given(flags))
    found = find_profiles(paths)
    terminal = Terminal()
    if not (found.files or found.spools):
        for error in found.errors:
            terminal.say(error)
        return 2

    courier, target = _open(settings, out, found)
    with closing(courier), closing(terminal):
        # A full disk does not get better by waiting.
        patience = Patience(retry_timeout_s if out is None else 0, terminal.say)
        sending = Sending(settings, courier, patience, terminal)
        for error in found.errors:
            sending.refuse(error)
        if found.files:
            sending.files(found.files, step_range=step_range, shift_to_now=shift_to_now, jobs=jobs)
        if found.spools and (shift_to_now or step_range or flags["run_id"]):
            terminal.say("a spool is sent as it was recorded, with its own run id, steps and times")
        for spool in found.spools:
            sending.spool(spool)

    account = sending.account
    if account.books.recorded or not account.bad_inputs:
        for line in summary(account, target):
            click.echo(printable(line), err=target == _STDOUT)
    for warning in warnings(account, shifted=shift_to_now, to_file=out is not None):
        terminal.say(warning)
    if account.failure or account.books.rejected:
        return 1
    return 2 if account.bad_inputs else 0


_STDOUT = "standard output"


def _open(settings: Settings, out: str | None, found: Found) -> tuple[Courier, str]:
    """A courier, and what to call the place that it delivers to."""
    if out is None:
        destination = resolve_destination(settings)
        names = {"otlp": destination.endpoint, "console": _STDOUT, "none": "nowhere"}
        return open_courier(destination), names.get(destination.exporter, destination.exporter)
    if out != "-":
        _check_out(out, found)
    is_stdout = out == "-" or is_same_file(out, "/dev/stdout")
    return open_file_courier(out), _STDOUT if is_stdout else out


def _check_out(out: str, found: Found) -> None:
    if any(is_same_file(out, path) for path in found.files):
        raise UsageError(f"--out {out} is one of the inputs, which are never changed")
    if holds_profile(Path(out)):
        raise UsageError(f"--out {out} would replace a profile; name the file to write")
    folders = Path(os.path.realpath(out)).parents
    if any(is_same_file(str(folder), spool) for folder in folders for spool in found.spools):
        raise UsageError(f"--out {out} is inside a spool, which is removed once it is sent")
