"""Spools that earlier releases made. Add a fixture for each format, and never make one again."""

import tarfile

from tests.support.backends import ROOT
from tests.support.jobs import spool_root, spools
from tests.support.sending import send


def test_version_1_opens_whole(receiver, capsys):
    """Its job was killed in step 6. One window is in the outbox, and another is still unread."""
    with tarfile.open(ROOT / "tests/fixtures/spool-v1.tar.gz") as archive:
        for member in archive:
            path = spool_root() / member.name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    spans = send(receiver, capsys, *spools()).sound()
    assert (spans.code, spans.err, spools()) == (0, "", [])
    assert list(spans.steps()) == [2, 5, 6] and spans.steps_with("aten::sin") == [2, 5]
    assert spans.steps()[6].attributes["otelprof.reason"] == "died"
    assert spans.one("last").attributes["otelprof.unfinished"] is True
    for forward in spans.named("forward"):
        assert forward.attributes["layer"] == 1
        assert forward.attributes["otelprof.input.shapes"] == ["[2,3]"]
    assert [event.attributes["loss"] for _, event in spans.events("done")] == [0.5, 0.5]
    assert {span.resource["otelprof.run.id"] for span in spans} == {"v1"}
