"""Whatever fails, the metrics count each step once."""

import pytest

from tests.support.backends import eventually
from tests.support.faulty_receiver import FaultyReceiver, Reply
from tests.support.jobs import runs, spools
from tests.support.steady import STEADY, finish
from tests.support.totals import counted_steps

TEMPORALITY = "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"


class FailingMetrics(FaultyReceiver):
    """`answers` are for the next exports, and `usual` for all after those."""

    def __init__(self):
        super().__init__("http")
        self.answers, self.usual = [], Reply()

    def _answer(self, call):
        if "metrics" in call.path:
            reply = self.answers.pop(0) if self.answers else self.usual
            if reply.status != "OK":
                return reply, b""
        return super()._answer(call)


@pytest.fixture
def faulty():
    with FailingMetrics() as receiver:
        yield receiver


@pytest.fixture(params=["cumulative", "delta"])
def start(request, jobs, faulty):
    usual = {TEMPORALITY: request.param, "OTEL_METRIC_EXPORT_INTERVAL": 200}
    usual |= {"endpoint": faulty.endpoint, "shutdown_timeout_s": 120}
    return lambda *arguments, **settings: jobs.python(STEADY, *arguments, **usual | settings)


def assert_counted(receiver, steps):
    assert counted_steps(receiver) == counted_steps(receiver, "otelprof.step.duration") == steps


def test_a_killed_shipper_is_taken_up_where_it_stood(start, faulty):
    job = start(600, 1, 0.002, 199, 399)
    for step in (199, 399):
        job.wait_for(f"paused after {step}")
        eventually(lambda step=step: counted_steps(faulty) > step - 100)
        shipper = job.shipper()
        job.go_on()
        shipper.kill()
        eventually(lambda shipper=shipper: not runs(shipper))
    finish(job)
    assert_counted(faulty, 600)


def test_failed_exports_are_made_up_for(start, faulty):
    job = start(60, 1, 0, 19, 39)
    eventually(lambda: counted_steps(faulty) == 20)
    faulty.usual = Reply(503)
    job.go_on()
    job.wait_for("paused after 39")
    faulty.answers += map(Reply, (503, 429, 400, 500, 503, 401, 503, 503))
    eventually(lambda: not faulty.answers)
    faulty.answers += map(Reply, (503, 503))
    faulty.usual = Reply()
    job.go_on()
    finish(job)
    assert_counted(faulty, 60)
    # Of these answers, only the 401 needs someone to act.
    expected = ("spans sent", "HTTP 401", "accepted again")
    assert all(any(words in line for words in expected) for line in job.warnings)


def test_the_last_metrics_wait_in_the_spool_for_send(start, faulty, jobs):
    job = start(30, 1, 0, 9, shutdown_timeout_s=3)
    eventually(lambda: counted_steps(faulty) == 10)
    faulty.usual = Reply(503)
    job.go_on()
    finish(job)
    assert "the last metrics are unsent" in job.err and "otelprof send" in job.err
    command = ("send", *spools(), "--endpoint", faulty.endpoint, "--retry-timeout-s", 0)
    assert "metrics are unsent" in jobs.otelprof(*command).finish(1).err
    faulty.usual = Reply()
    jobs.otelprof(*command).finish()
    assert_counted(faulty, 30)
    assert spools() == []


def test_a_token_refused_for_metrics_alone_is_said_in_the_jobs_log(jobs, faulty):
    faulty.usual = Reply(401)
    job = jobs.python(STEADY, 5, 1, 0, endpoint=faulty.endpoint, shutdown_timeout_s=120)
    finish(job)
    assert "metrics are refused" in job.warnings[0] and "check the credentials" in job.warnings[0]
    assert faulty.spans() and spools() == []


def test_send_exports_no_metrics_for_a_job_that_had_them_off(jobs, faulty):
    faulty.rule = lambda call: Reply(503)
    settings = {"endpoint": faulty.endpoint, "shutdown_timeout_s": 0}
    job = jobs.python(STEADY, 9, 1, 0, 4, OTEL_METRICS_EXPORTER="none", **settings)
    eventually(lambda: faulty.calls)
    job.kill_all()
    faulty.rule = lambda call: Reply()
    jobs.otelprof("send", *spools(), **settings).finish()
    assert faulty.spans() and faulty.metric_requests == []
