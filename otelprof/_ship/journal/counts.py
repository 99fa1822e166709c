"""A step's attributes and sums, and the batches that count towards them."""

from otelprof._core import attributes as names
from otelprof._core.model import Attributes
from otelprof._spool.pending import Period

_MAX_ATTRIBUTES = 128


def annotate(period: Period, attributes: Attributes, add: bool) -> None:
    if len(period.attributes) + len(period.sums) > _MAX_ATTRIBUTES:
        return
    if add and isinstance(elements := dict(attributes).get(names.BATCH_ELEMENTS), int):
        period.last_batch = attributes
        if elements <= period.largest_batch and names.BATCH_SHAPES in period.attributes:
            attributes = tuple(pair for pair in attributes if pair[0] != names.BATCH_SHAPES)
        period.largest_batch = max(period.largest_batch, elements)
    for name, value in attributes:
        if add and isinstance(value, int | float):
            period.sums[name] = period.sums.get(name, 0) + value
        else:
            period.attributes[name] = value


def take_over_batch(step: Period, before: Period) -> None:
    """A loop that numbers its own steps fetches each batch just before the step begins."""
    for item in reversed(before.ranges):
        if item.label.phase == "data":
            step.earlier_data_ns += item.end_ns - item.start_ns
        elif item.label.phase == "forward":
            # An evaluation's batches are its own. A lone one was being prepared, as by a teacher.
            lone = before.sums.get(names.BATCH_ELEMENTS) == before.largest_batch
            if step.earlier_data_ns or lone:
                annotate(step, before.last_batch, add=True)
            return
    step.attributes, step.sums = before.attributes | step.attributes, before.sums | step.sums
    step.largest_batch = max(step.largest_batch, before.largest_batch)
