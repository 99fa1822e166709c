from pathlib import Path

import pytest

from tests.support.backends import Jaeger, Prometheus


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.backends)


@pytest.fixture(scope="session")
def jaeger(tmp_path_factory):
    """One Jaeger for all tests, so give each job a service name of its own."""
    with Jaeger(tmp_path_factory.mktemp("jaeger")) as server:
        yield server


@pytest.fixture(scope="session")
def prometheus(tmp_path_factory):
    """One Prometheus for all tests, so give each job a run id of its own."""
    with Prometheus(tmp_path_factory.mktemp("prometheus")) as server:
        yield server
