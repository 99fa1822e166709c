"""Pure functions from a timeline to encoded spans, and from spans to step records."""
