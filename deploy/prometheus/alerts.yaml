# One alert for each rank. In Alertmanager, group by alertname and otelprof_run_id.
groups:
  - name: otelprof-alerts
    rules:
      - alert: OtelprofStraggler
        # The phase is left out of the labels: a change from forward to backward is no new alert.
        expr: max without (otelprof_phase) (rank_phase_cause:otelprof_straggler:ratio5m) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Rank {{ $labels.otelprof_rank }} of {{ $labels.otelprof_run_id }} keeps its peers
            waiting for {{ $value | humanizePercentage }} of each step. Likely cause:
            {{ $labels.cause }}.
          phase: >-
            {{ range printf
            "rank_phase_cause:otelprof_straggler:ratio5m{job=%q,otelprof_run_id=%q,otelprof_rank=%q}"
            $labels.job $labels.otelprof_run_id $labels.otelprof_rank | query
            }}{{ .Labels.otelprof_phase }}{{ end }}

      - alert: OtelprofStalled
        # No `for`: the rank has already waited out its stall_timeout_s.
        # Ranks that wait for one that evaluates or saves are not in a hang.
        expr: >-
          max by (job, otelprof_run_id, otelprof_role, otelprof_rank) (otelprof_stalled) > 0
          unless on (job, otelprof_run_id) max_over_time(otelprof_working[1m]) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            Rank {{ $labels.otelprof_rank }} of {{ $labels.otelprof_run_id }} makes no progress.
            Its `stall` span has the stacks and the last collective.

      - alert: OtelprofDataStarved
        expr: rank:otelprof_data_wait:ratio5m > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Rank {{ $labels.otelprof_rank }} of {{ $labels.otelprof_run_id }} waits for data for
            {{ $value | humanizePercentage }} of each step.

      - alert: OtelprofRecompiling
        # Longer than the rule's window, so that one burst of compilations does not fire it.
        expr: rank:otelprof_recompilations:increase5m > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Rank {{ $labels.otelprof_rank }} of {{ $labels.otelprof_run_id }} keeps compiling after
            start-up. Look for shapes that change.

      - alert: OtelprofNonFinite
        expr: |
          sum by (job, otelprof_run_id, otelprof_role, otelprof_rank) (
            increase(otelprof_steps_remarkable_total{otelprof_reason="non_finite"}[10m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Rank {{ $labels.otelprof_rank }} of {{ $labels.otelprof_run_id }} saw a NaN or an
            infinity.

      - alert: OtelprofLosingSpans
        expr: |
          sum by (job, otelprof_run_id, otelprof_outcome) (
            increase(otelprof_spans_total{otelprof_outcome=~"dropped|rejected"}[10m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Spans of {{ $labels.otelprof_run_id }} are being {{ $labels.otelprof_outcome }}. Run
            `otelprof doctor` beside the job.

      - alert: OtelprofSpoolBacklog
        # Half of the default max_spool_bytes.
        expr: max by (job, otelprof_run_id) (otelprof_spool_size_bytes) > 536870912
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            A spool of {{ $labels.otelprof_run_id }} holds {{ $value | humanize1024 }}B. At its cap,
            spans are dropped.
