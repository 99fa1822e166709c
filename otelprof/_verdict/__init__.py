"""Pure functions from step records to findings."""
