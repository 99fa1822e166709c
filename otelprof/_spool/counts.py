"""What became of every span that was recorded."""

from msgspec import Struct


class SpanCounts(Struct, kw_only=True):
    """Counts of spans: recorded = sent + folded + rejected + dropped + spooled."""

    recorded: int = 0
    sent: int = 0
    folded: int = 0
    # Refused for good by the receiver.
    rejected: int = 0
    # Lost here: to the size cap, a full disk or damage.
    dropped: int = 0

    @property
    def spooled(self) -> int:
        return self.recorded - self.sent - self.folded - self.rejected - self.dropped

    def record(self, spans: int = 0, folded: int = 0, dropped: int = 0) -> None:
        """Enter spans that are to be sent, and those that were folded or lost before that."""
        self.recorded += spans + folded + dropped
        self.folded += folded
        self.dropped += dropped

    def summary(self) -> str:
        """Counts that add up, as words."""
        parts = [f"{self.sent:,} sent", f"{self.folded:,} folded into their parents"]
        parts += [f"{self.rejected:,} rejected", f"{self.dropped:,} dropped"]
        parts += [f"{self.spooled:,} still in the spool"] if self.spooled else []
        return f"of {self.recorded:,} spans, {', '.join(parts)}"
