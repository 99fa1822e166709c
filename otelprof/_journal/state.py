"""What has been read from a journal and not yet shipped. Times are the job's monotonic ones.

The checkpoint stores these, so they are part of the spool's format: add fields with defaults.
"""

from msgspec import Struct, field

from otelprof._analyse.baseline import Pace, Quota
from otelprof._model import Attributes, Value
from otelprof._spool.records import Failure, Identified, Label, Thread, WindowClosed

NO_THREAD = Thread(0, 0, "")


class Recorded(Struct, array_like=True, gc=False):
    """A range. Its end is zero while it is open."""

    label: Label
    thread: Thread
    start_ns: int
    end_ns: int
    # The serial number of the period in which it began.
    period: int
    attributes: Attributes = ()
    failure: Failure | None = None
    unfinished: bool = False


class Happening(Struct, array_like=True, gc=False):
    name: str
    thread: Thread
    time_ns: int
    attributes: Attributes


class Period(Struct, kw_only=True, omit_defaults=True):
    """A step, or with no number, work outside any step."""

    serial: int = 0
    number: int | None = None
    lap: int = 0
    thread: Thread = NO_THREAD
    start_ns: int = 0
    end_ns: int = 0
    clock_offset_ns: int = 0

    # From `Began`. A period also gathers what is recorded just before that.
    begun: bool = False
    ships: bool = False
    window: int = 0
    captured: bool = False
    disturbed: bool = False
    paused_ns: int = 0
    explicit: bool = False
    awaits_device: bool = False

    ranges: list[Recorded] = []
    # Ranges that began here and ship elsewhere, so that the window's copies must go.
    moved: list[Recorded] = []
    events: list[Happening] = []
    # Events about this step that came at another time.
    late_events: list[Happening] = []
    attributes: dict[str, Value] = {}
    sums: dict[str, int | float] = {}
    events_dropped: int = 0
    folded_count: int = 0
    folded_ns: int = 0
    # The wait for this step's batch, where that came before the step.
    earlier_data_ns: int = 0
    # The elements in its largest batch, whose shapes it shows, and the counts of its last.
    largest_batch: int = 0
    last_batch: Attributes = ()

    failure: Failure | None = None
    # A status message that no exception gave.
    error: str | None = None
    reason: str | None = None
    unfinished: bool = False
    # Some of its records are missing.
    broken: bool = False
    # This rank ships it by its own decision.
    alone: bool = False
    # It adds to a step that has shipped, or will, under other ids.
    supplement: bool = False
    # When it was closed, and how many steps had ended by then.
    closed_ns: int = 0
    ordinal: int = 0

    def shell(self) -> "Period":
        """The same step with nothing in it."""
        return Period(
            number=self.number,
            lap=self.lap,
            thread=self.thread,
            start_ns=self.start_ns,
            end_ns=self.end_ns,
            clock_offset_ns=self.clock_offset_ns,
            ships=self.ships,
            ordinal=self.ordinal,
            supplement=True,
        )


class State(Struct, kw_only=True):
    identified: Identified
    labels: dict[int, Label] = {}
    threads: dict[int, Thread] = {}
    open_ranges: dict[int, list[Recorded]] = {}
    last_ns: int = 0
    serial: int = 0
    steps_ended: int = 0
    stopped: bool = False

    # A period goes from `current` to `settling`, and then ships, is held for its window, or ends.
    current: Period = field(default_factory=Period)
    settling: list[Period] = []
    held: list[Period] = []
    closed_windows: list[WindowClosed] = []
    # A window that grew too large to hold.
    abandoned_window: int = 0
    outside: Period = field(default_factory=Period)
    # Shells of the steps that have left, for events that come later still.
    recent: list[Period] = []
    # How many steps later a step's events have been seen to come.
    lateness: int = 0
    # The ordinal of the last step that got device times. They come in order.
    device_timed: int = 0
    last_shipping_serial: int = -1
    stepless: bool = False

    pace: Pace = field(default_factory=Pace)
    quota: Quota = field(default_factory=Quota)
    paused_ns: int = 0
    collectives: int = 0
    last_collective: str = ""
    # The stepping thread's last record, and what that was when a stall was reported.
    progress_ns: int = 0
    stalled_at_ns: int | None = None
    recovering: bool = False

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial
