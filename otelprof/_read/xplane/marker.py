"""What the job writes into an XPlane for the reader. Both import it, so it imports nothing."""

STEP_MARKER = "otelprof step"
