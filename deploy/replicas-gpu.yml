# Gives each engine of replicas.yml a GPU.
services:
  engine-1:
    build: { target: engine-cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]
  engine-2:
    build: { target: engine-cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]
