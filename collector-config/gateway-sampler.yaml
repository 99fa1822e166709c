# The gateway's second tier. It keeps or drops a trace whole, so a step never loses some of its
# ranks. Traces wait for the decision in memory, and are lost if this process is killed.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "[${env:LISTEN_HOST:-localhost}]:4317"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 6800, spike_limit_mib: 1200}
  tail_sampling:
    decision_wait: ${env:DECISION_WAIT:-30s}
    # A rank that comes late follows the decision made for the others.
    decision_cache: {sampled_cache_size: 500_000, non_sampled_cache_size: 500_000}
    policies:
      - name: errors
        type: status_code
        status_code: {status_codes: [ERROR]}
      - name: remarkable-steps # slow, stalled, non-finite, captured and so on
        type: string_attribute
        string_attribute: {key: otelprof.reason, values: [".+"], enabled_regex_matching: true}
      - name: first-group # so every window has a trace, and a job of up to 16 ranks loses none
        type: ottl_condition # numeric_attribute reads a bound of 0 as no bound
        ottl_condition: {error_mode: silent, span: ['span.attributes["otelprof.rank"] == 0']}
      - name: a-share-of-the-rest
        type: probabilistic
        probabilistic:
          sampling_percentage: ${env:SAMPLE_PERCENT:-10}

exporters:
  otlp_grpc/traces: # Tempo or Jaeger
    endpoint: ${env:TRACES_ENDPOINT:-tempo:4317}
    tls: {insecure: true}
    timeout: 30s
    retry_on_failure: {max_elapsed_time: 0s} # for ever
    sending_queue:
      sizer: bytes
      queue_size: 500_000_000
      block_on_overflow: true # the sampler cannot retry
      num_consumers: 4
      batch: {min_size: 1_000_000, max_size: 3_000_000} # gRPC servers take 4 MiB

extensions:
  health_check: {endpoint: "[${env:LISTEN_HOST:-localhost}]:13133"}

service:
  extensions: [health_check]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, tail_sampling]
      exporters: [otlp_grpc/traces]
  telemetry: # its own metrics, for Prometheus to scrape
    metrics:
      readers:
        - pull: {exporter: {prometheus: {host: "${env:LISTEN_HOST:-localhost}", port: 8888}}}
