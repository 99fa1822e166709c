"""Turns any number of range names into a bounded number of label values."""

import re
from collections import Counter

MAX_LABELS = 32
# `stage 1` and `stage 2` are worth telling apart. A fifth such name shows that it is a counter.
MAX_VARIANTS = 4
MAX_LENGTH = 80
OVERFLOW = "(other)"

_HEX = "[0-9a-fA-F]"
_COUNTER = re.compile(
    rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}|(?:0x)?{_HEX}{{8,}}|\d+(?:\.\d+)?"
)


class RangeLabels:
    def __init__(self) -> None:
        self._labels: set[str] = set()
        self._variants: Counter[str] = Counter()

    def of(self, name: str) -> str:
        if name in self._labels:
            return name
        label = name[:MAX_LENGTH].encode(errors="replace").decode() or OVERFLOW
        if label in self._labels:
            return label
        pattern = _COUNTER.sub("#", label)
        if self._variants[pattern] >= MAX_VARIANTS:
            label = pattern
        if len(self._labels) < MAX_LABELS:
            self._labels.add(label)
            self._variants[pattern] += 1
            return label
        return pattern if pattern in self._labels else OVERFLOW
