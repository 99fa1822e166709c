"""The lines of the doctor's report."""

from typing import Literal, NamedTuple


class Fact(NamedTuple):
    name: str
    value: str
    source: str = ""


class Check(NamedTuple):
    level: Literal["ok", "note", "warning", "problem", "fix"]
    text: str


Line = Fact | Check
