# Needs an adapter that serves Prometheus metrics to the custom metrics API.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: pelton
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: pelton }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: pelton_requests_waiting }
        target: { type: AverageValue, averageValue: "4" }
  behavior:
    # An empty queue says that there are enough replicas, not how many are spare.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pelton
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: pelton }
