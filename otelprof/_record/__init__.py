"""What runs inside the job: schedule, steps, ranges and identity, written to the spool."""
