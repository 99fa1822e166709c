"""What a release promised, as facts about paths, such as `"send --out": ["takes a value"]`.

Today's facts must include a release's, so additions are free unless they are required.
"""

import json
import re
import tarfile
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
REQUIRED = "required"


def unpack(fixture, folder):
    with tarfile.open(FIXTURES / fixture) as archive:
        archive.extractall(folder, filter="data")
    return folder


def load(fixture):
    return json.loads((FIXTURES / fixture).read_text())


def dump(sections):
    """JSON with a line for each path."""

    def section(facts):
        return ",\n".join(f"  {json.dumps(path)}: {json.dumps(facts[path])}" for path in facts)

    parts = (f"{json.dumps(name)}: {{\n{section(facts)}\n}}" for name, facts in sections.items())
    return "{\n" + ",\n".join(parts) + "\n}"


def breaks(released, today):
    """A line for each broken promise."""
    found = []
    for path, facts in released.items():
        if path not in today:
            found.append(f"{path} is gone")
        elif lost := [fact for fact in facts if fact not in (*today[path], REQUIRED)]:
            found.append(f"{path} was {lost}, and is now {today[path]}")
    for path, facts in today.items():
        owner = re.sub(r"[.( ][^.( ]*$", "", path)
        if REQUIRED in facts and owner in released and REQUIRED not in released.get(path, ()):
            found.append(f"{path} is now required")
    return found


def assert_kept(stored, again, path):
    """Maps may have gained keys, and arrays items at their end."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in again, f"{path}.{key} is lost"
            assert_kept(value, again[key], f"{path}.{key}")
    elif isinstance(stored, list):
        assert len(again) >= len(stored), f"{path} is cut short"
        for position, value in enumerate(stored):
            assert_kept(value, again[position], f"{path}.{position}")
    else:
        assert again == stored, f"{path} was {stored!r}, and is now {again!r}"
