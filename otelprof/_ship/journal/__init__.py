"""Reads a spool's journal, and makes timelines of it."""
