import os

import pytest

os.environ["_OTELPROF_STRICT"] = "1"

from tests.support.shared import TRACES


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path_factory):
    """No test sees the machine's settings or launcher, or shares a spool folder."""
    for name in list(os.environ):
        if name.startswith(("OTEL", "TORCHELASTIC_", "SLURM_", "TRACEPARENT")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OTELPROF_SPOOL_DIR", str(tmp_path_factory.mktemp("spool")))
    monkeypatch.setattr("otelprof._guard._said", set())


@pytest.fixture(scope="session")
def traces():
    """The folder of real profiles beside the checkout."""
    if not TRACES.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"the shared traces are not at {TRACES}")
    return TRACES
