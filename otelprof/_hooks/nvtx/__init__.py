"""NVTX ranges and marks: ours, and those that the job makes through other libraries."""
