"""What both the job and the shipper know: the model, attributes, identity and settings."""
