apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      annotations:
        sidecar.opentelemetry.io/inject: otelprof
    spec:
      initContainers:
        - {name: collector, $patch: delete}
      volumes:
        - {name: collector-config, $patch: delete}
