"""The account of what became of every span."""

from msgspec import Struct


class Books(Struct, kw_only=True):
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

    def since(self, earlier: "Books") -> "Books":
        """The account of the spans that were still spooled or unread at that time."""
        added = {
            name: getattr(self, name) - getattr(earlier, name) for name in self.__struct_fields__
        }
        added["recorded"] += earlier.spooled
        return Books(**added)
