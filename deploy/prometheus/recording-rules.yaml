# A rank is (job, run, role, rank), and its peers are the other ranks of its (job, run, role).
# The verdict uses undisturbed steps only, and durations only, so hosts' clocks need not agree.
groups:
  - name: otelprof-recording
    rules:
      - record: rank:otelprof_steady_steps:rate5m
        expr: |
          sum by (job, otelprof_run_id, otelprof_role, otelprof_rank) (
            rate(otelprof_steps_steady_total[5m])
          ) > 0

      # Seconds of a mean step, by phase. They add up to the step.
      - record: rank_phase:otelprof_step_seconds:mean5m
        expr: |
          sum by (job, otelprof_run_id, otelprof_role, otelprof_rank, otelprof_phase) (
            rate(otelprof_phase_time_seconds_total{otelprof_disturbed="false"}[5m])
          )
          / ignoring (otelprof_phase) group_left () rank:otelprof_steady_steps:rate5m

      - record: rank:otelprof_step_seconds:mean5m
        expr: sum without (otelprof_phase) (rank_phase:otelprof_step_seconds:mean5m)

      - record: rank:otelprof_data_wait:ratio5m
        expr: |
          rank_phase:otelprof_step_seconds:mean5m{otelprof_phase="data"}
          / ignoring (otelprof_phase) rank:otelprof_step_seconds:mean5m

      # One rank often saves for all of them. That makes a slow step, not a slow rank.
      - record: rank:otelprof_wait_seconds:mean5m
        expr: |
          sum without (otelprof_phase) (
            rank_phase:otelprof_step_seconds:mean5m{otelprof_phase=~"collective|checkpoint"}
          )
          and ignoring (otelprof_phase)
          rank_phase:otelprof_step_seconds:mean5m{otelprof_phase="collective"}

      - record: rank:otelprof_batch_elements:mean5m
        expr: |
          sum by (job, otelprof_run_id, otelprof_role, otelprof_rank) (
            rate(otelprof_batch_elements_total{otelprof_disturbed="false"}[5m])
          )
          / rank:otelprof_steady_steps:rate5m

      - record: rank:otelprof_recompilations:increase5m
        expr: |
          sum by (job, otelprof_run_id, otelprof_role, otelprof_rank) (
            increase(otelprof_compilations_total{otelprof_disturbed="false"}[5m])
          )

      # Among n ranks, the others' mean less one's own value is (mean - own) * n / (n - 1).
      # A rank with no peers gets no factor, and so no verdict.
      - record: role:otelprof_peer_factor:ratio
        expr: |
          count without (otelprof_rank) (rank:otelprof_wait_seconds:mean5m)
          / (count without (otelprof_rank) (rank:otelprof_wait_seconds:mean5m) - 1 > 0)

      # How much longer a rank's peers wait in collectives than it does, as a share of the step.
      - record: rank:otelprof_peers_wait:ratio5m
        expr: |
          (
            avg without (otelprof_rank) (rank:otelprof_wait_seconds:mean5m)
            - ignoring (otelprof_rank) group_right () rank:otelprof_wait_seconds:mean5m
          )
          * ignoring (otelprof_rank) group_left () role:otelprof_peer_factor:ratio
          / rank:otelprof_step_seconds:mean5m

      # The straggler waits least. Ranks about as bad, such as those of one bad host, count too.
      - record: rank:otelprof_straggler:ratio5m
        expr: |
          rank:otelprof_peers_wait:ratio5m > 0.1
          and (
            rank:otelprof_peers_wait:ratio5m
            >= ignoring (otelprof_rank) group_left ()
            0.8 * max without (otelprof_rank) (rank:otelprof_peers_wait:ratio5m)
          )

      # The phase in which a straggler most exceeds its peers, and by how many seconds a step.
      - record: rank_phase:otelprof_straggler_excess_seconds:mean5m
        expr: |
          topk without (otelprof_phase) (1,
            (
              rank_phase:otelprof_step_seconds:mean5m{otelprof_phase!~"collective|checkpoint"}
              - ignoring (otelprof_rank) group_left () (
                sum without (otelprof_rank) (rank_phase:otelprof_step_seconds:mean5m)
                / ignoring (otelprof_phase) group_left ()
                count without (otelprof_rank) (rank:otelprof_step_seconds:mean5m)
              )
            )
            * ignoring (otelprof_rank, otelprof_phase) group_left () role:otelprof_peer_factor:ratio
            and ignoring (otelprof_phase) rank:otelprof_straggler:ratio5m
          )

      # A rank's batch size over its peers' mean.
      - record: rank:otelprof_batch_elements:ratio5m
        expr: |
          rank:otelprof_batch_elements:mean5m
          * ignoring (otelprof_rank) group_left ()
          (count without (otelprof_rank) (rank:otelprof_batch_elements:mean5m) - 1 > 0)
          / (
            sum without (otelprof_rank) (rank:otelprof_batch_elements:mean5m)
            - ignoring (otelprof_rank) group_right () rank:otelprof_batch_elements:mean5m
          )

      # The verdict: a straggler's share of the step, labelled with its phase and likely cause.
      - record: rank_phase_cause:otelprof_straggler:ratio5m
        expr: |
          rank:otelprof_straggler:ratio5m
          * ignoring (otelprof_phase, cause) group_right () group without () (
            label_replace(
              rank_phase:otelprof_straggler_excess_seconds:mean5m{
                otelprof_phase=~"forward|backward"
              }
              and ignoring (otelprof_phase) rank:otelprof_batch_elements:ratio5m > 1.15,
              "cause", "larger inputs", "otelprof_phase", ".*"
            )
            or ignoring (cause)
            label_replace(label_replace(label_replace(label_replace(label_replace(
              rank_phase:otelprof_straggler_excess_seconds:mean5m,
              "cause", "compute", "otelprof_phase", ".*"),
              "cause", "unknown", "otelprof_phase", "other"),
              "cause", "data", "otelprof_phase", "data"),
              "cause", "garbage collection", "otelprof_phase", "gc"),
              "cause", "recompilation", "otelprof_phase", "compile")
          )
