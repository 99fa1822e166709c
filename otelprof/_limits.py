"""The standard `OTEL_*_LIMIT` variables."""

import os
from collections.abc import Mapping

from msgspec import Struct

from otelprof._guard import warn_once


class Limits(Struct, frozen=True, kw_only=True):
    """How much one span may hold. `None` means that the user set no limit."""

    span_attributes: int = 128
    event_attributes: int = 128
    # `max_events_per_step` bounds events, and the SDK's default of 128 would undercut it.
    events: int | None = None
    links: int = 128
    value_length: int | None = None


def read_limits(environ: Mapping[str, str] = os.environ) -> Limits:
    """As the specification asks, a bad value is reported and then ignored."""
    found = {}
    for field, variables in _VARIABLES.items():
        for variable in variables:
            text = environ.get(variable, "").strip()
            if text.isascii() and text.isdigit() and len(text) < 19:
                found[field] = int(text)
                break
            if text:
                warn_once(variable, f"{variable}={text!r} is ignored: expected a whole number")
    return Limits(**found)


_VARIABLES = {
    "span_attributes": ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT"),
    "event_attributes": ("OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT"),
    "events": ("OTEL_SPAN_EVENT_COUNT_LIMIT",),
    "links": ("OTEL_SPAN_LINK_COUNT_LIMIT",),
    "value_length": ("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"),
}
