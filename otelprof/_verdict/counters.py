"""Ranges such as `batch 1041` are one part of the step, whatever their number."""

import re
from collections import Counter

from otelprof._verdict.run import Run

# `stage 1` and `stage 2` are worth telling apart. A fifth such name shows that it is a counter.
_MOST_VARIANTS = 4
_NUMBER = re.compile(r"\d+")


def merge_counted_parts(run: Run) -> None:
    parts = {part for step in run.steps for part in step.phases_ns}
    patterns = {part: _NUMBER.sub("#", part) for part in parts}
    variants = Counter(patterns.values())
    renamed = {part: name for part, name in patterns.items() if variants[name] > _MOST_VARIANTS}
    for step in run.steps if renamed else ():
        merged: dict[str, int] = {}
        for part, ns in step.phases_ns.items():
            name = renamed.get(part, part)
            merged[name] = merged.get(name, 0) + ns
        step.phases_ns = merged
