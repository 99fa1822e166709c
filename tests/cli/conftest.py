import functools

import pytest

from tests.support import sending


@pytest.fixture
def send(receiver, capsys):
    return functools.partial(sending.send, receiver, capsys)


@pytest.fixture
def file_of(tmp_path):
    def write(content, name="trace.json"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else sending.text_of(content))
        return path

    return write
