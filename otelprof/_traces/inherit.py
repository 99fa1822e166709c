"""Device work takes the shapes, dtypes and collective attributes of the op that launched it."""

from collections.abc import Sequence
from functools import cache

from otelprof._core import attributes as names
from otelprof._core.model import Attributes, Site, Slice
from otelprof._traces.nesting import NO_PARENT

_INPUTS = frozenset({names.INPUT_SHAPES, names.INPUT_DTYPES})
_HANDED_DOWN = _INPUTS | {
    names.COLLECTIVE_NAME,
    names.COLLECTIVE_BYTES,
    names.COLLECTIVE_GROUP,
    names.COLLECTIVE_GROUP_SIZE,
}
# A collective shows as a few nested ops, and any of them may be the one that knows its size.
_COLLECTIVE_LEVELS = 4
# Launch calls and Python frames that may lie between a kernel and its op.
_MAX_CLIMB = 64


class AttributeInheritance:
    """Remembers the sites it has made for one timeline, so that alike kernels still share one."""

    def __init__(self) -> None:
        self._of_site, self._site_with = cache(_handed_down), cache(_site_with)

    def apply(self, work: Slice, parent: int, slices: list[Slice], parents: Sequence[int]) -> Slice:
        """A copy of `work` that has what its op hands down, or `work` itself if that is nothing."""
        inherited = self._inherited(parent, slices, parents)
        if not inherited:
            return work
        site = self._site_with(work.site, inherited)
        return Slice(site, work.start_ns, work.end_ns, work.flow, work.cause, work.detail)

    def _inherited(self, index: int, slices: list[Slice], parents: Sequence[int]) -> Attributes:
        for _ in range(_MAX_CLIMB):
            if index == NO_PARENT or slices[index].site.kind not in ("launch", "python"):
                break
            index = parents[index]
        if index == NO_PARENT:
            return ()
        inherited = self._handed_down_by(slices[index])
        if len(inherited) == 0 or inherited[0][0] != names.COLLECTIVE_NAME:
            return inherited if slices[index].site.kind == "op" else ()
        for _ in range(_COLLECTIVE_LEVELS):
            index = parents[index]
            outer = () if index == NO_PARENT else self._handed_down_by(slices[index])
            if not outer or outer[0][0] != names.COLLECTIVE_NAME:
                break
            inherited = tuple((dict(outer) | dict(inherited)).items())
        return inherited

    def _handed_down_by(self, op: Slice) -> Attributes:
        """What an op hands down, with the collective's name first if it has one."""
        own = op.detail.attributes if op.detail else ()
        if own and any(key in _HANDED_DOWN for key, _ in own):
            return _handed_down(op.site, own)
        return self._of_site(op.site)


def _handed_down(site: Site, own: Attributes = ()) -> Attributes:
    chosen = {key: value for key, value in site.attributes + own if key in _HANDED_DOWN}
    return tuple(sorted(chosen.items(), key=lambda pair: pair[0] != names.COLLECTIVE_NAME))


def _site_with(site: Site, inherited: Attributes) -> Site:
    if site.kind != "kernel":
        inherited = tuple(pair for pair in inherited if pair[0] in _INPUTS)
    merged = dict(inherited) | dict(site.attributes)
    if names.COLLECTIVE_BYTES not in dict(site.attributes):
        # Then its collective was guessed from its name, and an all-to-all runs as `SendRecv`.
        merged |= {key: value for key, value in inherited if key == names.COLLECTIVE_NAME}
    return Site(site.name, site.kind, site.lane, tuple(merged.items()))
