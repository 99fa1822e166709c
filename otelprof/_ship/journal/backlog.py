"""A device lags behind its host, so a window begins with work that earlier steps dispatched."""

from otelprof._core import attributes as names
from otelprof._core.model import DEVICE_KINDS, Lane, Site, Slice, Timeline

_XLA_RUN = (names.CATEGORY, "XLA Modules")


def set_backlog_apart(window: Timeline) -> None:
    """Put it outside any step: by its time alone, it would count for the window's first."""
    if not window.steps:
        return
    sites = {work.site for work in window.slices}
    queued = {site for site in sites if site.kind in DEVICE_KINDS or _XLA_RUN in site.attributes}
    if not queued:
        return
    flows = {work.flow for work in window.slices} - {0}
    device_work = [work for work in window.slices if work.site in queued]
    own_from_ns = min((work.start_ns for work in device_work if work.cause in flows), default=0)
    if backlog := [work for work in device_work if work.start_ns < own_from_ns]:
        before_ns = min(step.start_ns for step in window.steps) - 1
        site = Site("dispatched before the window", "other", Lane())
        window.slices.append(origin := Slice(site, before_ns, before_ns, max(flows) + 1))
        for work in backlog:
            work.cause = origin.flow
