apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - { name: pelton-engine, newName: registry.example/pelton-engine-cpu, newTag: 0.1.0 }
  - { name: pelton-tokenizer, newName: registry.example/pelton-tokenizer, newTag: 0.1.0 }
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: { name: pelton }
      spec:
        template:
          spec:
            initContainers:
              - name: engine
                resources:
                  limits: { cpu: "4", memory: 4Gi }
            containers:
              - name: tokenizer
                args: [tokenizer, --workers, "1"]
                resources:
                  limits: { cpu: "1", memory: 1Gi }
