"""What a benchmark reports: a measurement beside a baseline from the same run."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """`ratio` is `ours / baseline`, held to `at_most` or `at_least` where there is a target."""

    name: str
    ours: float
    baseline: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline

    @property
    def met(self) -> bool:
        under = self.at_most is None or self.ratio <= self.at_most
        return under and (self.at_least is None or self.ratio >= self.at_least)


def show(results: Iterable[Result]) -> int:
    """Print a line for each result, and return an exit code that says whether all targets held."""
    missed = False
    for result in results:
        line = f"{result.name}: {result.ours:,.6g} against {result.baseline:,.6g} {result.unit}"
        line += f", ratio {result.ratio:.5g}"
        for word, bound in (("at most", result.at_most), ("at least", result.at_least)):
            if bound is not None:
                line += f" (target: {word} {bound:.4g}, {'met' if result.met else 'MISSED'})"
        print(line, flush=True)
        missed |= not result.met
    return int(missed)
