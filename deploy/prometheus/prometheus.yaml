# Start Prometheus with --web.enable-otlp-receiver and --enable-feature=exemplar-storage.
global:
  evaluation_interval: 30s
rule_files: [recording-rules.yaml, alerts.yaml]
storage:
  tsdb:
    # Collectors deliver what they queued during an outage.
    out_of_order_time_window: 30m
