# The same job, with its Collector injected by the OpenTelemetry operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - collector.yaml
  - ../job
patches:
  - path: inject.yaml
  - patch: |-
      $patch: delete
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: collector-config}
