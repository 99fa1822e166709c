"""Send one profile that a job has dropped in a watched folder."""

from collections.abc import Callable
from pathlib import Path

from otelprof._core.guard import warn
from otelprof._core.settings import Settings
from otelprof._otlp.exporter import Exporter
from otelprof._ship.profiles.conversion import Converter, Tally
from otelprof._ship.profiles.history import place_next_profile
from otelprof._spool.counts import SpanCounts


def send_dropped_file(
    path: Path,
    settings: Settings,
    exporter: Exporter,
    keep_trying: Callable[[str, float], bool],
    *,
    folder: Path | None = None,
    records: Path | None = None,
) -> SpanCounts:
    """Raises `InputError`. If `keep_trying` gives up, what is unsent counts as `spooled`.

    Sending a file again gives the same ids. Files of one run are joined if they have the same run
    id or `folder` (by default their own). What that needs is remembered in a hidden file in
    `records` (by default the folder of the spools).
    """
    converter = Converter(record_values=settings.record_values)
    survey = converter.survey(path)
    for problem in survey.problems:
        warn(f"{path}: {problem}")
    folder = folder or Path(survey.outlines[0].folder)
    placements = place_next_profile(survey.outlines, settings, folder, records)
    counts = SpanCounts(recorded=survey.dropped, dropped=survey.dropped)
    given_up = False
    refusal = None
    for item in converter.convert(path, placements):
        if isinstance(item, Tally):
            counts.recorded += item.spans + item.folded
            counts.folded += item.folded
        elif not given_up:
            receipt = exporter.deliver(item, keep_trying)
            counts.sent += receipt.sent
            counts.rejected += receipt.rejected
            given_up = receipt.unsent is not None
            refusal = receipt.problem if receipt.rejected else refusal
    if refusal:
        warn(f"{path}: the receiver refused {counts.rejected:,} spans: {refusal}")
    return counts
