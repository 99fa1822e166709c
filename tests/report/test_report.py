import json

import pytest

from benchmarks.diagnosis import ENDINGS, SLOWDOWNS, is_right, laboratory
from otelprof._cli.main import main
from tests.support.jobs import spools
from tests.support.simulated import Job, on
from tests.support.steady import STEADY, finish


@pytest.fixture
def report(capsys):
    def run(*arguments, code=0):
        assert main(["report", *map(str, arguments)]) == code
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return run


def test_findings_come_first_and_as_json(report, tmp_path):
    path = Job(on(2, forward=30)).write(tmp_path / "run.jsonl")
    text = report(path)
    assert text.index("Rank 2 is slow in forward") < text.index("Where the step goes")
    (finding,) = report(path, "--json")["findings"]
    assert (finding["kind"], finding["rank"], finding["phase"]) == ("straggler", 2, "forward")
    report(path, "--fail-on-findings", code=1)
    assert report(path, "--json", "--role", "last=2")["findings"] == []


def test_a_healthy_run_says_nothing_found(report, tmp_path):
    assert "nothing found" in report(Job().write(tmp_path / "run.jsonl")).lower()


def test_a_baseline_can_fail_a_job(report, tmp_path):
    old = Job().write(tmp_path / "old.jsonl")
    new = Job(on(None, backward=20), seed=1).write(tmp_path / "new.jsonl")
    (finding,) = report(new, "--baseline", old, "--json")["findings"]
    assert (finding["kind"], finding["phase"]) == ("regression", "backward")
    report(new, "--baseline", old, "--max-slowdown", 5, code=1)
    report(new, "--baseline", old, "--max-slowdown", 50)
    report(old, "--baseline", new, "--max-slowdown", 5)


def test_real_profiles_give_operators_and_kernels_by_shape(report, traces):
    (run,) = report(traces / "kineto/v100_dlrm_8rank", "--json", "--by-shape")["runs"]
    assert (len(run["ranks"]), run["steps"], len(run["kernels"])) == (8, 1, 10)
    assert run["kernels"][0]["name"].startswith("nccl")
    assert any(row["shapes"] for row in run["operators"])


def test_every_real_profile_gets_a_report_and_a_page(report, traces, tmp_path):
    runs = report(traces, "--json", "--html", tmp_path / "all.html")["runs"]
    assert len(runs) >= 20 and (tmp_path / "all.html").stat().st_size < 20e6


def test_a_spool_is_read_and_left_as_it_is(report, jobs):
    finish(jobs.python(STEADY, 12, 2, 0, shipper="external", shutdown_timeout_s=0))
    (spool,) = spools()
    before = {path: path.read_bytes() for path in spool.iterdir()}
    assert report(spool, "--json")["runs"][0]["steps"] == 12
    assert {path: path.read_bytes() for path in spool.iterdir()} == before


@pytest.fixture(scope="module")
def lab():
    with laboratory() as started:
        yield started


@pytest.mark.parametrize("fault", SLOWDOWNS | ENDINGS)
def test_a_fault_in_a_real_four_rank_job_is_found(lab, fault):
    findings = lab.findings(fault, rank=2, slowdown=1.0)
    assert is_right(findings, fault, 2), findings
    if fault == "inputs":
        assert findings[0].cause == "larger_inputs"


def test_the_demo(jobs):
    job = jobs.otelprof("demo").finish()
    assert "straggler: Rank 1 is slow in data" in job.out
    assert "── rank 0" in job.out and "── rank 1" in job.out
    assert (job.folder / "otelprof-demo.html").stat().st_size > 10_000
