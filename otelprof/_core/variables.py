"""The standard `OTEL_*` variables. They serve other programs too, so a bad one never raises."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from otelprof._core.errors import UsageError
from otelprof._core.guard import warn_once

_Value = TypeVar("_Value")

OTLP_PREFIX = "OTEL_EXPORTER_OTLP_"
_MAX_SHOWN = 60
_SHORTEST_INTERVAL_S = 0.1
_LONGEST_INTERVAL_S = 86_400.0


class Choice(NamedTuple):
    """A value, and the setting or variable that it came from."""

    value: str
    source: str

    @property
    def standard(self) -> bool:
        return self.source.startswith("OTEL_")

    def reject(self, problem: str, *, secret: bool = False) -> None:
        """Raise for a setting of our own. Warn, once, for a standard variable."""
        label = self.source if secret else f"{self.source}={self.value[:_MAX_SHOWN]!r}"
        if not self.standard:
            raise UsageError(f"{label}: {problem}")
        warn_once(self.source, f"{label} is ignored: {problem}")


def variables(environ: Mapping[str, str], *names: str) -> list[Choice]:
    """Those that are set. Empty means unset."""
    return [Choice(value, name) for name in names if (value := environ.get(name, "").strip())]


def first_understood(
    choices: Iterable[Choice], parse: Callable[[str], _Value]
) -> tuple[_Value, Choice] | None:
    """Rejects each choice for which `parse` raises ValueError, and goes on to the next."""
    for choice in choices:
        try:
            return parse(choice.value), choice
        except ValueError as error:
            problem = str(error)
        choice.reject(problem)
    return None


def one_of(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if str(value).lower() not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
        return str(value).lower()

    return parse


def is_true(choices: Iterable[Choice]) -> bool:
    """Only the nearest counts: as the specification asks, a bad value there means false."""
    found = first_understood(list(choices)[:1], one_of("true", "false"))
    return found is not None and found[0] == "true"


class MetricOptions(NamedTuple):
    interval_s: float = 60.0
    temporality: str = "cumulative"
    exemplar_filter: str = "trace_based"


def read_metric_options(environ: Mapping[str, str] = os.environ) -> MetricOptions:
    def read(name: str, parse: Callable[[str], _Value], default: _Value) -> _Value:
        found = first_understood(variables(environ, name), parse)
        return found[0] if found else default

    default, name = MetricOptions(), "OTEL_METRIC_EXPORT_INTERVAL"
    interval_s = read(name, _interval_s, default.interval_s)
    if interval_s < _SHORTEST_INTERVAL_S:
        warn_once(name, f"{name}={environ[name].strip()} is in milliseconds, and is raised to 100")
    return MetricOptions(
        min(max(interval_s, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S),
        read(
            f"{OTLP_PREFIX}METRICS_TEMPORALITY_PREFERENCE",
            one_of("cumulative", "delta", "lowmemory"),
            default.temporality,
        ),
        read(
            "OTEL_METRICS_EXEMPLAR_FILTER",
            one_of("trace_based", "always_on", "always_off"),
            default.exemplar_filter,
        ),
    )


def _interval_s(text: str) -> float:
    try:
        milliseconds = float(text)
    except ValueError:
        milliseconds = math.nan
    if not milliseconds > 0:
        raise ValueError("expected milliseconds, such as 60000")
    return milliseconds / 1000
