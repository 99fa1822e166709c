"""Questions about received spans."""

from tests.support.receiver import assert_sound


class Spans(list):
    def __init__(self, spans):
        super().__init__(spans)
        self._by_id = {(span.trace_id, span.span_id): span for span in self}

    def sound(self):
        assert_sound(self)
        return self

    def named(self, name):
        return sorted((span for span in self if span.name == name), key=lambda span: span.start_ns)

    def one(self, name):
        (span,) = self.named(name)
        return span

    def of_kind(self, kind):
        found = (span for span in self if span.attributes["otelprof.kind"] == kind)
        return sorted(found, key=lambda span: span.start_ns)

    def steps(self, rank=0):
        """The `rank` spans of numbered steps, by number. A step's supplements are left out."""
        return {
            step_of(span): span
            for span in self.named(f"rank {rank}")
            if step_of(span) is not None
            and span.attributes.get("otelprof.reason") not in ("stalled", "paused", "late_events")
        }

    def steps_with(self, name):
        return [step_of(span) for span in self.named(name)]

    def above(self, span):
        """The names of its ancestors, nearest first."""
        names = []
        while span.parent_id:
            span = self._by_id[span.trace_id, span.parent_id]
            names.append(span.name)
        return names

    def events(self, name):
        """(span, event) pairs, in order of time."""
        pairs = [(span, event) for span in self for event in span.events if event.name == name]
        return sorted(pairs, key=lambda pair: pair[1].time_ns)


def step_of(span):
    return span.attributes.get("otelprof.step")
