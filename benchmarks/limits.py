"""What it costs `send` and `report` to refuse a small file that holds too much."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import oversized

# A child's peak memory starts from its parent's, so a small process stands in between.
_METER = """
import resource, subprocess, sys
code = subprocess.run(sys.argv[1:], capture_output=True).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"exit {code}, {used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss >> 10} MB")
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, (command, _, _) in oversized.CASES.items():
            path = oversized.write(name, Path(folder, "input.gz"), 60_000_000)
            flags = ["--exporter", "none"] if command == "send" else []
            run = [sys.executable, "-m", "otelprof", command, path, *flags]
            print(f"{command}, {name}, {path.stat().st_size:,} bytes: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", _METER, *run], check=True)


if __name__ == "__main__":
    main()
