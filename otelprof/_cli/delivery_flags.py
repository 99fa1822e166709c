"""Where `send` and `watch` deliver. They remove a spool afterwards, so it has to be somewhere."""

from collections.abc import Mapping

from otelprof._cli.options import given
from otelprof._core.destination import resolve_destination
from otelprof._core.settings import Settings, resolve_settings


def delivery_settings(flags: Mapping[str, object]) -> Settings:
    """`--endpoint` asks for OTLP, whatever exporter a variable names."""
    chosen = given(flags)
    if "endpoint" in chosen:
        chosen.setdefault("exporter", "otlp")
    return resolve_settings(chosen)


def why_discarded(settings: Settings) -> str | None:
    destination = resolve_destination(settings)
    if destination.exporter != "none":
        return None
    source = "--exporter or OTELPROF_EXPORTER" if settings.exporter else "OTEL_TRACES_EXPORTER"
    return f"{source} is none. Say where spans go with --endpoint URL or --exporter otlp"
