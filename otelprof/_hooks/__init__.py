"""Everything that touches another library in the job."""
