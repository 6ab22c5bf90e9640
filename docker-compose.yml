# docker compose up                                            on the CPU
# docker compose -f docker-compose.yml -f deploy/gpu.yml up    on a GPU
# docs/operating/deploy.md lists the variables and the profiles.
name: pelton

x-service: &service
  restart: unless-stopped
  init: true
  stop_grace_period: 40s # pelton gives open requests 30 s
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-environment: &environment
  PELTON_MODEL: ${PELTON_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  PELTON_API_KEY: ${PELTON_API_KEY:-}
  HF_TOKEN: ${HF_TOKEN:-}
  PELTON_HEALTH_PORT: 50053 # plain text, even with TLS

services:
  engine: &engine
    <<: *service
    pull_policy: build
    build: { context: ., dockerfile: deploy/Dockerfile, target: engine-cpu }
    environment: *environment
    volumes: [models:/cache/models, kernels:/cache/kernels]
    healthcheck:
      test: [CMD, python, /opt/healthcheck.py, 127.0.0.1:50053]
      interval: 5s
      start_period: 1h # a first download; the first success ends it

  tokenizer: &tokenizer
    <<: *service
    pull_policy: build
    build: { context: ., dockerfile: deploy/Dockerfile, target: tokenizer }
    environment:
      <<: *environment
      PELTON_ENGINE: engine:50052
      PELTON_METRICS_PORT: 9000 # for Prometheus, and not published
    volumes: [models:/cache/models]
    ports:
      - ${PELTON_PUBLISH_HOST:-127.0.0.1}:${PELTON_PORT:-50051}:50051
      - ${PELTON_PUBLISH_HOST:-127.0.0.1}:${PELTON_HTTP_PORT:-8000}:8000
    depends_on:
      engine: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, /opt/healthcheck.py, 127.0.0.1:50053]
      interval: 5s
      start_period: 5m

  engine-embedder:
    <<: *engine
    profiles: [embedder]
    environment: &embedder
      <<: *environment
      PELTON_MODEL: ${PELTON_EMBEDDER:-sentence-transformers/all-MiniLM-L6-v2}

  embedder:
    <<: *tokenizer
    profiles: [embedder]
    environment:
      <<: *embedder
      PELTON_ENGINE: engine-embedder:50052
    ports:
      - ${PELTON_PUBLISH_HOST:-127.0.0.1}:${PELTON_EMBEDDER_PORT:-50061}:50051
      - ${PELTON_PUBLISH_HOST:-127.0.0.1}:${PELTON_EMBEDDER_HTTP_PORT:-8001}:8000
    depends_on:
      engine-embedder: { condition: service_healthy }

  locust:
    <<: *service
    profiles: [loadtest]
    pull_policy: build
    build: { context: ., dockerfile: deploy/Dockerfile, target: loadtest }
    command: [-f, loadtest/locustfile.py, --host, tokenizer:50051, --web-host, 0.0.0.0]
    environment:
      PELTON_API_KEY: ${PELTON_API_KEY:-}
    ports: [127.0.0.1:8089:8089]
    depends_on:
      tokenizer: { condition: service_healthy }

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    entrypoint: [prometheus, --web.listen-address=0.0.0.0:9090]
    command: [--config.file=/etc/pelton/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/pelton/prometheus.yml:ro
      - metrics:/prometheus

  grafana:
    <<: *service
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # to view only
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/pelton.json
    volumes:
      - ./deploy/monitoring/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/monitoring/dashboards:/etc/grafana/provisioning/dashboards:ro
    ports: [127.0.0.1:3000:3000]
    depends_on: [prometheus]

volumes:
  models:
  kernels:
  metrics:
