"""The on-disk format that a job and its shipper share."""
