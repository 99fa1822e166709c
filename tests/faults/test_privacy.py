import os
import stat

import pytest

from otelprof._spool import folder
from tests.support.backends import eventually
from tests.support.faulty_receiver import FaultyReceiver, Reply
from tests.support.jobs import spool_root, spools
from tests.support.steady import STEADY, finish

SECRET = "hunter2hunter2"
UNSHIPPED = {"shipper": "external", "shutdown_timeout_s": 0}


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_header_is_in_no_log_command_line_or_file(jobs, protocol):
    source = STEADY.replace("phases=False", f"phases=False, headers={{'x-key': '{SECRET}'}}")
    with FaultyReceiver(protocol) as faulty:
        faulty.rule = lambda call: Reply("UNAVAILABLE", f"bad key {call.headers['x-key']}")
        job = jobs.python(source, 2, 2, 0, 0, endpoint=faulty.endpoint, shutdown_timeout_s=1)
        eventually(lambda: len(faulty.calls) > 1)
        shipper = job.shipper()
        assert SECRET not in repr((shipper.cmdline(), shipper.environ()))
        job.go_on()
        finish(job)
    assert faulty.calls[0].headers["x-key"] == SECRET
    assert "otelprof send" in job.err and SECRET not in job.out + job.err
    eventually(lambda: not folder.file_sizes(spools()[0], "."))
    assert not any(SECRET.encode() in path.read_bytes() for path in spools()[0].iterdir())


def test_the_default_folder_is_private_and_a_planted_one_is_refused(jobs, tmp_path):
    default = {"spool_dir": "", "TMPDIR": tmp_path / "tmp", **UNSHIPPED}
    root = tmp_path / "tmp" / f"otelprof-{os.geteuid()}"
    root.parent.mkdir()
    (tmp_path / "elsewhere").mkdir()
    root.symlink_to(tmp_path / "elsewhere")
    job = jobs.python(STEADY, 1, 1, 0, **default)
    finish(job)
    assert "is a link or belongs to another user" in job.err and not any(root.iterdir())
    root.unlink()
    finish(jobs.python(STEADY, 1, 1, 0, **default))
    assert all(stat.S_IMODE(p.stat().st_mode) & 0o077 == 0 for p in (root, *root.rglob("*")))


def test_links_in_or_to_a_spool_are_not_followed(jobs, receiver, tmp_path):
    finish(jobs.python(STEADY, 1, 1, 0, **UNSHIPPED))
    (spool,) = spools()
    link = spool_root() / f"{folder.SPOOL_PREFIX}link"
    link.symlink_to(spool)
    job = jobs.otelprof("send", link, "--endpoint", receiver.http_endpoint).finish(2)
    assert "because it is a link" in job.err
    victim = tmp_path / "victim"
    victim.write_text("untouched")
    for name in (folder.STATUS, folder.LEDGER, f"{folder.OUTBOX_PREFIX}000000000000-0-1"):
        (spool / name).symlink_to(victim)
    jobs.otelprof("send", spool, "--endpoint", receiver.http_endpoint).finish()
    assert victim.read_text() == "untouched" and len(receiver.spans()) == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_strangers_spool_is_refused(jobs, receiver):
    finish(jobs.python(STEADY, 1, 1, 0, **UNSHIPPED))
    os.chown(spools()[0], 4242, 4242)
    job = jobs.otelprof("send", *spools(), "--endpoint", receiver.http_endpoint).finish(2)
    assert "neither the folder's owner nor its group" in job.err and receiver.spans() == []


def test_a_windows_spans_hold_no_tensor_contents(shipped):
    import torch

    import otelprof.torch

    x = torch.tensor([31337.0, 31337.0])
    with otelprof.torch.profile(record_shapes=True, profile_memory=True) as prof:
        with otelprof.range("r", inputs=x):
            (x * x[0]).sum().item()
        prof.step()
    spans = shipped()
    described = [(s.name, s.attributes, [e.attributes for e in s.events]) for s in spans]
    assert spans.named("aten::mul") and "31337." not in repr(described)
