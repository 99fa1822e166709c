"""What hooks tell `otelprof run` about an unmodified script's loop."""

from collections.abc import Callable


class LoopListener:
    """This one ignores it all."""

    def on_optimizer(self) -> None:
        """A torch optimizer was made."""

    def on_optimizer_step(self) -> None:
        """A torch training step has ended."""

    def on_jax_step(self) -> None:
        """A JAX step annotation is about to begin its step."""

    def in_worker(self, function: Callable[..., object]) -> Callable[..., object]:
        """What a new worker process runs in place of `function`. It must be picklable."""
        return function


listener = LoopListener()
