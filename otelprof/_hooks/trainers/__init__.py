"""Callbacks for Lightning and for Hugging Face's Trainer."""
