# docker compose -f docker-compose.yml -f deploy/gpu.yml up
# Needs the NVIDIA Container Toolkit and a driver for CUDA 13 (580 or later).
services:
  engine: &gpu
    build: { target: engine-cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["${PELTON_GPU:-0}"], capabilities: [gpu] }]
  engine-embedder: *gpu
