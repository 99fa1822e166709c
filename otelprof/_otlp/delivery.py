"""How long a command keeps trying a receiver that fails."""

import time
from collections.abc import Callable


class Patience:
    """A `keep_trying` for the exporter, which gives up after `timeout_s` of nothing but failure."""

    def __init__(
        self,
        timeout_s: float,
        say: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.exhausted = False
        self._timeout_s = timeout_s
        self._say, self._clock, self._sleep = say, clock, sleep
        self._deadline: float | None = None
        self._said = False

    def __call__(self, problem: str, delay_s: float) -> bool:
        now = self._clock()
        if self._deadline is None:
            self._deadline = now + self._timeout_s
        if self.exhausted or now + delay_s > self._deadline:
            self.exhausted = True
            return False
        if not self._said:
            self._said = True
            self._say(f"{problem}; trying for up to {self._timeout_s:g} s")
        self._sleep(delay_s)
        return True

    def progressed(self) -> None:
        self._deadline = None
