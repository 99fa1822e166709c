apiVersion: 1
providers:
  - name: otelprof
    type: file
    options: {path: /etc/grafana/dashboards}
