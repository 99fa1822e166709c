"""The verdict of the Prometheus rules, on half an hour of simulated ranks in `promtool`."""

import pytest
import yaml

from tests.support.backends import ROOT, output_of, program

MINUTES = 30
HEALTHY = {"data": 0.02, "forward": 0.3, "backward": 0.55, "optimizer": 0.08, "other": 0.02}
ALL_REDUCE_S = 0.03


def series(name, rank, values, role=None, **more):
    labels = {"run_id": "r", "rank": rank, **({"role": role} if role else {}), **more}
    inside = "".join(f',otelprof_{key}="{value}"' for key, value in labels.items())
    return {"series": f'otelprof_{name}{{job="j",instance="r-{rank}"{inside}}}', "values": values}


def growing(a_minute):
    return f"0+{a_minute}x{MINUTES}"


def job(ranks, extra_s=(), batches=(), roles=(), disturbed="false"):
    """Ranks in lockstep. `extra_s` has, by rank, the seconds that it adds to phases."""
    extra_s, batches, roles = dict(extra_s), dict(batches), dict(roles)
    work = [
        {phase: HEALTHY.get(phase, 0) + more.get(phase, 0) for phase in HEALTHY | more}
        for more in (extra_s.get(rank, {}) for rank in range(ranks))
    ]
    step_s = max(sum(phases.values()) for phases in work) + ALL_REDUCE_S
    steps = 60 / step_s
    for rank, phases in enumerate(work):
        own = {"role": roles.get(rank), "disturbed": disturbed}
        if disturbed == "false":
            yield series("steps_steady_total", rank, growing(steps), roles.get(rank))
        yield series("batch_elements_total", rank, growing(steps * batches.get(rank, 100)), **own)
        for phase, seconds in {**phases, "collective": step_s - sum(phases.values())}.items():
            values = growing(steps * seconds)
            yield series("phase_time_seconds_total", rank, values, phase=phase, **own)


def expect(tmp_path, given, expectations, at="25m"):
    """`expectations` has, by expression, the labels of the series that it must give."""
    checks = [
        {
            "expr": expression,
            "eval_time": at,
            "exp_samples": [{"labels": labels, "value": 1} for labels in expected],
        }
        for expression, expected in expectations.items()
    ]
    run(tmp_path, given, promql_expr_test=checks)


def run(tmp_path, given, **checks):
    files = [str(ROOT / "deploy/prometheus" / n) for n in ("recording-rules.yaml", "alerts.yaml")]
    suite = {
        "rule_files": files,
        "group_eval_order": ["otelprof-recording", "otelprof-alerts"],
        "tests": [{"interval": "1m", "input_series": list(given), **checks}],
    }
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
    output_of(program("promtool"), "test", "rules", tmp_path / "suite.yaml")


VERDICT = (
    "group by (otelprof_rank, otelprof_phase, cause) (rank_phase_cause:otelprof_straggler:ratio5m)"
)
FIRING = 'group by (alertname, otelprof_rank) (ALERTS{alertstate="firing"})'


def verdict(rank, phase, cause):
    return f'{{otelprof_rank="{rank}",otelprof_phase="{phase}",cause="{cause}"}}'


def alert(name, rank=""):
    return f'{{alertname="Otelprof{name}"' + (f',otelprof_rank="{rank}"}}' if rank != "" else "}")


@pytest.mark.parametrize(
    ("ranks", "extra_s", "batch", "phase", "cause"),
    [
        (2, {"data": 0.2}, 100, "data", "data"),
        (4, {"forward": 0.07, "backward": 0.13}, 100, "backward", "compute"),
        (4, {"forward": 0.07, "backward": 0.13}, 125, "backward", "larger inputs"),
        (4, {"gc": 0.2}, 100, "gc", "garbage collection"),
        (4, {"compile": 0.2}, 100, "compile", "recompilation"),
        (4, {"other": 0.2}, 100, "other", "unknown"),
        (128, {"optimizer": 0.2}, 100, "optimizer", "compute"),
    ],
)
def test_a_straggler_is_named_with_its_phase_and_cause(
    tmp_path, ranks, extra_s, batch, phase, cause
):
    expectations = {VERDICT: [verdict(1, phase, cause)], FIRING: [alert("Straggler", 1)]}
    expect(tmp_path, job(ranks, {1: extra_s}, {1: batch}), expectations)


@pytest.mark.parametrize(("ranks", "slow"), [(32, range(8, 16)), (16, range(8))])
def test_every_rank_of_a_slow_host_is_named(tmp_path, ranks, slow):
    given = job(ranks, {rank: {"forward": 0.3 + rank / 1000} for rank in slow})
    expect(tmp_path, given, {VERDICT: [verdict(rank, "forward", "compute") for rank in slow]})


@pytest.mark.parametrize(
    "given",
    [
        job(4),
        job(1, {0: {"forward": 1}}),
        job(4, {2: {"forward": 0.05}}),
        job(4, {0: {"checkpoint": 0.3}}),
        job(4, {2: {"data": 1}}, disturbed="true"),
        job(4, {rank: {"forward": 0.4} for rank in (2, 3)}, roles={2: "last", 3: "last"}),
    ],
    ids=["healthy", "alone", "noise", "saving for all", "profiling", "a heavier stage"],
)
def test_nothing_is_found(tmp_path, given):
    expect(tmp_path, given, {VERDICT: [], FIRING: []})


def test_a_job_starved_on_every_rank_has_no_straggler(tmp_path):
    given = job(2, {rank: {"data": 0.5} for rank in range(2)})
    expect(tmp_path, given, {FIRING: [alert("DataStarved", rank) for rank in range(2)]})


def test_only_lasting_compilation_is_an_alert(tmp_path):
    given = [
        series("compilations_total", 0, growing(1), disturbed="false"),
        series("compilations_total", 1, "0x19 7x10", disturbed="false"),
        series("compilations_total", 2, growing(1), disturbed="true"),
    ]
    expect(tmp_path, given, {f"max_over_time({FIRING}[30m:1m])": [alert("Recompiling", 0)]}, "30m")


def test_waiting_for_a_rank_that_works_is_no_alert(tmp_path):
    given = [series("stalled", 1, "0x20 1x10"), series("working", 0, "0x20 1x10")]
    expect(tmp_path, given, {FIRING: []})


def test_stalls_and_losses_are_alerts(tmp_path):
    given = [
        series("stalled", 0, "0x24 1"),
        series("stalled", 1, "0x20 1 1 0 0 0"),
        series("steps_remarkable_total", 2, "0x22 1 1 1", reason="non_finite"),
        series("steps_remarkable_total", 3, growing(1), reason="slow"),
        series("spans_total", 0, growing(5), outcome="dropped"),
        series("spans_total", 0, growing(5), outcome="folded"),
        series("spool_size_bytes", 0, growing(50e6)),
    ]
    firing = [
        alert("Stalled", 0),
        alert("NonFinite", 2),
        *map(alert, ("LosingSpans", "SpoolBacklog")),
    ]
    expect(tmp_path, given, {FIRING: firing})


def test_the_straggler_alert_says_what_was_found(tmp_path):
    labels = {"job": "j", "otelprof_run_id": "r", "otelprof_rank": "2"}
    expected = {
        "exp_labels": {**labels, "cause": "data", "severity": "warning"},
        "exp_annotations": {
            "summary": "Rank 2 of r keeps its peers waiting for 20% of each step. "
            "Likely cause: data.",
            "phase": "data",
        },
    }
    check = {"eval_time": "25m", "alertname": "OtelprofStraggler", "exp_alerts": [expected]}
    run(tmp_path, job(4, {2: {"data": 0.25}}), alert_rule_test=[check])
