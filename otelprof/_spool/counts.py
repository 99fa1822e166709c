"""The account of what became of every span."""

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

    def summary(self) -> str:
        """Counts that add up, as words."""
        parts = [f"{self.sent:,} sent", f"{self.folded:,} folded into their parents"]
        parts += [f"{self.rejected:,} rejected", f"{self.dropped:,} dropped"]
        parts += [f"{self.spooled:,} still in the spool"] if self.spooled else []
        return f"of {self.recorded:,} spans, {', '.join(parts)}"

    def since(self, earlier: "SpanCounts") -> "SpanCounts":
        """The account of the spans that were still spooled or unread at that time."""
        added = {
            name: getattr(self, name) - getattr(earlier, name) for name in self.__struct_fields__
        }
        added["recorded"] += earlier.spooled
        return SpanCounts(**added)
