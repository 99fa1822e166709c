# Gives the pods the names train-0.train, train-1.train and so on.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2 # with parallelism and NODES
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      # Shared by the job's own exit, the drain and the Collector's last requests.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        fsGroup: 2000 # the group through which the job and the watcher share the spool
        seccompProfile: {type: RuntimeDefault}

      containers:
        - name: trainer
          image: trainer
          command:
            - torchrun
            - --nnodes=$(NODES)
            - --nproc-per-node=$(RANKS_PER_NODE)
            - --node-rank=$(NODE_INDEX)
            - --master-addr=$(FIRST_NODE)
            - --master-port=29500
            - -m
            - otelprof
            - run
            - train.py
          env:
            - {name: NODES, value: "2"}
            - {name: RANKS_PER_NODE, value: "8"}
            - {name: FIRST_NODE, value: train-0.train}
            - name: NODE_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: HOME, value: /tmp}
            - {name: OTELPROF_SHIPPER, value: external}
            - {name: OTELPROF_SPOOL_DIR, value: /var/spool/otelprof}
            - &service {name: OTEL_SERVICE_NAME, value: train}
            - &run
              name: OTELPROF_RUN_ID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - &namespace
              name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - &pod
              name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - &uid
              name: POD_UID
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
            - &node
              name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - &resource
              name: OTEL_RESOURCE_ATTRIBUTES
              value: "service.namespace=$(POD_NAMESPACE),k8s.namespace.name=$(POD_NAMESPACE),\
                k8s.job.name=$(OTELPROF_RUN_ID),k8s.pod.name=$(POD_NAME),k8s.pod.uid=$(POD_UID),\
                k8s.node.name=$(NODE_NAME)"
          resources:
            requests: {cpu: "32", memory: 256Gi, ephemeral-storage: 10Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
          securityContext:
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spool, mountPath: /var/spool/otelprof}
            - {name: trainer-tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}

      # Native sidecars stop after the job, last first: the watcher drains into a live Collector.
      # They have no startup probe, so that a broken one cannot keep the job from starting.
      initContainers:
        - name: collector
          image: otel/opentelemetry-collector-contrib:0.165.0
          restartPolicy: Always
          args: [--config=/etc/otelprof/sidecar.yaml]
          env:
            - name: LISTEN_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: TRACES_ENDPOINT, value: "otelprof-gateway:4317"}
            - {name: METRICS_ENDPOINT, value: "http://otelprof-gateway:4318"}
            - {name: QUEUE_DIR, value: /var/lib/otelcol}
            - {name: GOMEMLIMIT, value: 280MiB}
          livenessProbe:
            httpGet: {path: /, port: 13133}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # A stopping Collector leaves its queue on a disk that ends with the pod.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: 100m, memory: 256Mi, ephemeral-storage: 2Gi}
            limits: {cpu: "1", memory: 512Mi}
          securityContext: &sidecar-security
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: collector-config, mountPath: /etc/otelprof, readOnly: true}
            - {name: collector-queue, mountPath: /var/lib/otelcol}

        - name: otelprof
          image: otelprof
          restartPolicy: Always
          command: [otelprof, watch, /var/spool/otelprof]
          args:
            - --endpoint=http://localhost:4317
            - --health-host=$(POD_IP)
            - --health-port=8686
            - --drain-timeout-s=45
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: OTEL_METRIC_EXPORT_INTERVAL, value: "15000"}
            # For the profiles that a job drops in the folder. A spool names its own job.
            - *service
            - *run
            - *namespace
            - *pod
            - *uid
            - *node
            - *resource
          livenessProbe:
            httpGet: {path: /healthz, port: 8686}
            timeoutSeconds: 5
            failureThreshold: 12
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "2", memory: 4Gi} # a large profile is read whole
          securityContext: *sidecar-security
          volumeMounts:
            - {name: spool, mountPath: /var/spool/otelprof}
            - {name: otelprof-tmp, mountPath: /tmp}

      # No sizeLimit: passing one evicts the pod. The spools and the queue cap themselves.
      volumes:
        - {name: spool, emptyDir: {}}
        - {name: trainer-tmp, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
        - {name: otelprof-tmp, emptyDir: {}}
        - {name: collector-queue, emptyDir: {}}
        - {name: collector-config, configMap: {name: collector-config}}
