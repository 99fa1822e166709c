"""Works out which optimizer's step ends a training step, when a loop has several."""

from collections.abc import Callable, Hashable, Set


class Rounds:
    """A round is one step of each optimizer, and it ends with the last of them.

    The first round waits for every optimizer that exists. If one comes round again before the
    round has ended, we were waiting for an optimizer that is idle or slower: the round ends then,
    late, and later rounds end with the optimizer that was last.
    """

    def __init__(self, existing: Callable[[], Set[Hashable]]) -> None:
        self._existing = existing
        self._closer: Hashable | None = None
        self._stepped: dict[Hashable, None] = {}
        # The optimizers of the round that has just ended.
        self.last: dict[Hashable, None] = {}

    @property
    def has_begun(self) -> bool:
        return bool(self._stepped)

    def extend_last(self, optimizer: Hashable) -> None:
        """`optimizer` has stepped straight after a round's end, so it is that round's last."""
        self._closer, self.last[optimizer] = optimizer, None

    def ends_before(self, optimizer: Hashable) -> bool:
        """`optimizer` is about to step."""
        if optimizer not in self._stepped:
            return False
        return self._end_with(next(reversed(self._stepped)))

    def ends_after(self, optimizer: Hashable) -> bool:
        """`optimizer` has stepped."""
        self._stepped[optimizer] = None
        if optimizer == self._closer:
            return self._end_with(optimizer)
        existing = self._existing()
        if self._closer not in existing and existing <= self._stepped.keys():
            return self._end_with(optimizer)
        return False

    def _end_with(self, closer: Hashable) -> bool:
        self._closer = closer
        self.last, self._stepped = self._stepped, {}
        return True
