# Gives each engine of replicas.yml a GPU.
x-cuda: &cuda
  image: pelton-engine-cuda
  build: { target: engine-cuda }

services:
  engine-1:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]
  engine-2:
    <<: *cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]
