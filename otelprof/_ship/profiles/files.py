"""Send one profile that a job has dropped in a watched folder."""

from collections.abc import Callable
from pathlib import Path

from otelprof._core.guard import warn
from otelprof._core.settings import Settings
from otelprof._otlp.courier import Courier
from otelprof._ship.profiles.arrivals import seat_arrival
from otelprof._ship.profiles.conversion import Converter, Tally
from otelprof._spool.books import Books


def send_dropped_file(
    path: Path,
    settings: Settings,
    courier: Courier,
    keep_trying: Callable[[str, float], bool],
    *,
    folder: Path | None = None,
    records: Path | None = None,
) -> Books:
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
    placements = seat_arrival(survey.outlines, settings, folder, records)
    books = Books(recorded=survey.dropped, dropped=survey.dropped)
    given_up = False
    refusal = None
    for item in converter.convert(path, placements):
        if isinstance(item, Tally):
            books.recorded += item.spans + item.folded
            books.folded += item.folded
        elif not given_up:
            receipt = courier.deliver(item, keep_trying)
            books.sent += receipt.sent
            books.rejected += receipt.rejected
            given_up = receipt.unsent is not None
            refusal = receipt.problem if receipt.rejected else refusal
    if refusal:
        warn(f"{path}: the receiver refused {books.rejected:,} spans: {refusal}")
    return books
