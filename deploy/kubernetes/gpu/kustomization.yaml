apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - { name: pelton-engine, newName: registry.example/pelton-engine-cuda, newTag: 0.1.0 }
  - { name: pelton-tokenizer, newName: registry.example/pelton-tokenizer, newTag: 0.1.0 }
configMapGenerator:
  - name: pelton
    behavior: merge
    literals: [PELTON_MODEL=meta-llama/Llama-3.2-1B-Instruct] # gated: needs HF_TOKEN
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: { name: pelton }
      spec:
        template:
          spec:
            tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
            initContainers:
              - name: engine
                resources:
                  requests: { cpu: "2", memory: 8Gi }
                  limits: { nvidia.com/gpu: 1 }
            containers:
              - name: tokenizer
                args: [tokenizer, --workers, "4"]
                resources:
                  requests: { cpu: "4", memory: 2Gi }
