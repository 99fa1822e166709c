"""Spools that earlier releases made. Add a fixture for each format, and never make one again."""

import tarfile

from tests.support.backends import ROOT
from tests.support.jobs import spool_root, spools
from tests.support.sending import send


def sent(fixture, receiver, capsys):
    with tarfile.open(ROOT / "tests/fixtures" / fixture) as archive:
        for member in archive:
            path = spool_root() / member.name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    spans = send(receiver, capsys, *spools()).sound()
    assert (spans.code, spans.err, spools()) == (0, "", [])
    return spans


def test_version_1_opens_whole(receiver, capsys):
    """Its job was killed in step 6. One window is in the outbox, and another is still unread."""
    spans = sent("spool-v1.tar.gz", receiver, capsys)
    assert list(spans.steps()) == [2, 5, 6] and spans.steps_with("aten::sin") == [2, 5]
    assert spans.steps()[6].attributes["otelprof.reason"] == "died"
    assert spans.one("last").attributes["otelprof.unfinished"] is True
    for forward in spans.named("forward"):
        assert forward.attributes["layer"] == 1
        assert forward.attributes["otelprof.input.shapes"] == ["[2,3]"]
    assert [event.attributes["loss"] for _, event in spans.events("done")] == [0.5, 0.5]
    assert {span.resource["otelprof.run.id"] for span in spans} == {"v1"}


def test_version_1_with_idle_steps_opens_whole(receiver, capsys):
    """Steps 20, 50 and 60 were slow. Its shipper was killed in step 50, and its job in step 70."""
    steps = sent("spool-v1-idle.tar.gz", receiver, capsys).steps()
    reasons = {number: step.attributes["otelprof.reason"] for number, step in steps.items()}
    assert reasons == {20: "slow", 50: "slow", 60: "slow", 70: "died"}
    assert steps[60].attributes["otelprof.batch.shapes"] == ["[2,3]"]
    assert steps[60].attributes["otelprof.samples"] == 2
    assert steps[60].attributes["otelprof.baseline_ns"] < 30_000_000
