"""Finds the steps of a loop with no optimizer, from its loader or else its model's calls."""

from time import monotonic_ns

from otelprof._hooks import loop

# A loop that calls no module has steps only if it works on its batches for this long.
_LEAST_WORK_NS = 2_000_000
_MAX_MODULES = 256


class InferenceSteps:
    """Modules and loaders are known by their ids."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        # The loader that drives the loop. Each fetch from it ends a step, once one has had work.
        self._loader = 0
        self._has_stepped = False
        self._fetched_ns = 0
        # With no loader, each call of this module does. It is the first that is called twice.
        self._model = 0
        self._called: set[int] = set()
        # When the running step's last forward or backward call returned, or 0 if it has had none.
        self._worked_until_ns = 0

    def before_fetch(self, loader: int) -> None:
        if (session := loop.session_for("torch")) is None:
            return
        if self._loader == 0 or (loader != self._loader and self._worked_until_ns):
            self.finish()
            self._loader = loader
        if loader != self._loader:
            return
        worked = self._fetched_ns and monotonic_ns() - self._fetched_ns >= _LEAST_WORK_NS
        if self._worked_until_ns or (not self._called and (worked or self._has_stepped)):
            self._has_stepped = True
            self._end_step()
        session.resume()

    def after_fetch(self, loader: int, exhausted: bool) -> None:
        if loader == self._loader:
            self._fetched_ns = monotonic_ns()
            if exhausted:
                self.finish()

    def before_forward(self, module: int) -> None:
        loop.claim("torch")
        if (session := loop.session_for("torch")) is None:
            return
        if not self._loader:
            self._model = self._model or (module if module in self._called else 0)
            if module == self._model:
                self._end_step()
        if len(self._called) < _MAX_MODULES:
            self._called.add(module)
        session.resume()

    def after_work(self) -> None:
        self._worked_until_ns = monotonic_ns()

    def finish(self) -> None:
        """No more steps follow from this loop, so one that is open ended with its last call."""
        if (self._called or self._loader) and (session := loop.session_for("torch")) is not None:
            # One batch through the model, as a check before training, is no loop.
            if self._worked_until_ns and session.steps_done:
                session.step_and_pause(ended_ns=self._worked_until_ns)
            else:
                session.pause(keep_window=True)
        self._reset()

    def _end_step(self) -> None:
        self._worked_until_ns = 0
        loop.end_step("torch")
