# Two replicas behind HAProxy:
#   docker compose -f deploy/replicas.yml up
#   docker compose -f deploy/replicas.yml -f deploy/replicas-gpu.yml up    one GPU each
# For one more, add an engine and a tokenizer here and its two lines in haproxy.cfg.
name: pelton-replicas

# These repeat ../docker-compose.yml, because several releases of Compose mishandle `extends`
# beside `depends_on`. A test keeps the two alike.
x-environment: &environment
  HF_TOKEN: ${HF_TOKEN:-}
  PELTON_API_KEY: ${PELTON_API_KEY:-}
  PELTON_HEALTH_PORT: 50053
  PELTON_MODEL: ${PELTON_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

x-service: &service
  cap_drop: [ALL]
  init: true
  pull_policy: build
  restart: unless-stopped
  security_opt: [no-new-privileges:true]
  stop_grace_period: 40s

x-engine: &engine
  <<: *service
  build: { context: .., dockerfile: deploy/Dockerfile, target: engine-cpu }
  environment: *environment
  healthcheck:
    { test: [CMD, python, /opt/healthcheck.py, "127.0.0.1:50053"], interval: 5s, start_period: 1h }
  volumes: [models:/cache/models, kernels:/cache/kernels]

x-tokenizer: &tokenizer
  <<: *service
  build: { context: .., dockerfile: deploy/Dockerfile, target: tokenizer }
  healthcheck:
    { test: [CMD, python, /opt/healthcheck.py, "127.0.0.1:50053"], interval: 5s, start_period: 5m }
  volumes: [models:/cache/models]

services:
  engine-1: *engine
  engine-2: *engine

  tokenizer-1:
    <<: *tokenizer
    # It serves for 2 s after its health turns, by which time the proxy has noticed.
    environment: { <<: *environment, PELTON_ENGINE: "engine-1:50052", PELTON_DRAIN_DELAY: 2 }
    depends_on: { engine-1: { condition: service_healthy, restart: true } }

  tokenizer-2:
    <<: *tokenizer
    environment: { <<: *environment, PELTON_ENGINE: "engine-2:50052", PELTON_DRAIN_DELAY: 2 }
    depends_on: { engine-2: { condition: service_healthy, restart: true } }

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
