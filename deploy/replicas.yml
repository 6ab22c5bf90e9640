# Two replicas behind HAProxy:
#   docker compose -f deploy/replicas.yml up
#   docker compose -f deploy/replicas.yml -f deploy/replicas-gpu.yml up    one GPU each
# For one more, add an engine and a tokenizer here and its two lines in haproxy.cfg.
name: pelton-replicas

x-engine: &engine
  extends: { file: ../docker-compose.yml, service: engine }

x-tokenizer: &tokenizer
  extends: { file: ../docker-compose.yml, service: tokenizer }

services:
  engine-1: *engine
  engine-2: *engine

  tokenizer-1:
    <<: *tokenizer
    # It serves for 2 s after its health turns, by which time the proxy has noticed.
    environment: { PELTON_ENGINE: "engine-1:50052", PELTON_DRAIN_DELAY: 2 }
    ports: !reset []
    depends_on: !override { engine-1: { condition: service_healthy, restart: true } }

  tokenizer-2:
    <<: *tokenizer
    environment: { PELTON_ENGINE: "engine-2:50052", PELTON_DRAIN_DELAY: 2 }
    ports: !reset []
    depends_on: !override { engine-2: { condition: service_healthy, restart: true } }

  proxy:
    image: haproxy:2.6
    command: [haproxy, -f, /usr/local/etc/haproxy/haproxy.cfg]
    restart: unless-stopped
    stop_grace_period: 40s
    volumes: [./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    ports:
      - ${PELTON_PUBLISH_HOST:-127.0.0.1}:${PELTON_PORT:-50051}:50051
      - ${PELTON_PUBLISH_HOST:-127.0.0.1}:${PELTON_HTTP_PORT:-8000}:8000
    depends_on:
      tokenizer-1: { condition: service_healthy }
      tokenizer-2: { condition: service_healthy }

volumes:
  models:
  kernels:
