"""The real profiles that live beside the checkout, and their expected figures."""

import json
from decimal import Decimal
from pathlib import Path

TRACES = Path(__file__).resolve().parents[3] / "shared" / "traces"


def manifest(prefix=""):
    """Facts by path. Without the folder, one placeholder lets the `traces` fixture say so."""
    if not TRACES.is_dir():
        return {"absent": {}}
    entries = json.loads((TRACES / "manifest.json").read_text(), parse_float=Decimal)
    return {entry["path"]: entry["facts"] for entry in entries if entry["path"].startswith(prefix)}
