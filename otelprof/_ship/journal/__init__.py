"""Turns a journal's records into step records, and into timelines of the steps that ship."""
