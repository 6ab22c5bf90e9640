apiVersion: v1
kind: Service
metadata:
  name: pelton
spec:
  selector: { app.kubernetes.io/name: pelton }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pelton
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: pelton }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: grpc }, { port: http }, { port: metrics }]
---
# A Service spreads connections; a gateway spreads calls. Name yours, and your hosts, in an overlay.
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  name: pelton
spec:
  parentRefs: [{ name: gateway }]
  hostnames: [grpc.pelton.example]
  rules:
    - backendRefs: [{ name: pelton, port: 50051 }]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: pelton
spec:
  parentRefs: [{ name: gateway }]
  hostnames: [api.pelton.example]
  rules:
    - matches:
        - path: { type: PathPrefix, value: /v1 }
        - path: { type: Exact, value: /tokenize }
        - path: { type: Exact, value: /detokenize }
        - path: { type: Exact, value: /tokenizer_info }
        - path: { type: Exact, value: /health }
      backendRefs: [{ name: pelton, port: 8000 }]
      timeouts: { request: 0s } # none, since an answer may stream for minutes
