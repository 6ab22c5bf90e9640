apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [replicas.yaml, scaling.yaml, network.yaml]
configMapGenerator:
  # Both containers read these. Any option of `pelton engine` or `pelton tokenizer` can be added.
  - name: pelton
    literals:
      - PELTON_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - PELTON_LOG_FORMAT=json
      - PELTON_DRAIN_DELAY=5
      - PELTON_DRAIN_TIMEOUT=30
