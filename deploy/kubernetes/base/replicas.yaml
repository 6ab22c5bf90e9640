# A StatefulSet, so that each replica keeps its model cache on any storage class.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pelton
spec:
  serviceName: pelton
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: pelton }
  template:
    metadata:
      labels: { app.kubernetes.io/name: pelton }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9000" }
    spec:
      terminationGracePeriodSeconds: 45 # PELTON_DRAIN_DELAY, PELTON_DRAIN_TIMEOUT and 10 s to exit
      enableServiceLinks: false # or the Service would set PELTON_PORT, to tcp://...
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # As a sidecar, the engine starts before the tokenizer and stops only after it has drained.
        - name: engine
          image: pelton-engine
          restartPolicy: Always
          env:
            - { name: PELTON_HOST, value: 127.0.0.1 } # out of reach of other pods
            # So it needs no TLS, and takes none from the ConfigMap.
            - { name: PELTON_TLS_CERT, value: "" }
            - { name: PELTON_TLS_KEY, value: "" }
            - { name: PELTON_TLS_CLIENT_CA, value: "" }
          envFrom:
            - configMapRef: { name: pelton }
            - secretRef: { name: pelton, optional: true } # HF_TOKEN, PELTON_API_KEY
          volumeMounts:
            - { name: models, mountPath: /cache/models }
          startupProbe:
            exec: { command: [python, /opt/healthcheck.py, "127.0.0.1:50052"] }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800 # an hour, for a first download
          livenessProbe:
            exec: { command: [python, /opt/healthcheck.py, "127.0.0.1:50052"] }
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
      containers:
        - name: tokenizer
          image: pelton-tokenizer
          env:
            - { name: PELTON_ENGINE, value: "127.0.0.1:50052" }
            # Probes and scrapes come with no key and no TLS.
            - { name: PELTON_HEALTH_PORT, value: "50053" }
            - { name: PELTON_METRICS_PORT, value: "9000" }
          envFrom:
            - configMapRef: { name: pelton }
            - secretRef: { name: pelton, optional: true }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: http, containerPort: 8000 }
            - { name: metrics, containerPort: 9000 }
          volumeMounts:
            - { name: models, mountPath: /cache/models }
          startupProbe:
            httpGet: { path: /health, port: metrics }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: { port: 50053 }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # Not health, which turns while the engine restarts: open streams resume after that.
          livenessProbe:
            tcpSocket: { port: http }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
  volumeClaimTemplates:
    - metadata: { name: models }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 30Gi } # docs/operating/scaling.md shows how to raise it
