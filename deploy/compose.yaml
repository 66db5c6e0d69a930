# A dispatcher and pools on one machine:
#   feedline keygen
#   FEEDLINE_KEY=$(cat ~/.config/feedline/key) DATA=/data docker compose -f deploy/compose.yaml up --build
# Add --scale pool=N for more pools, and --profile gpu (before `up`) for one on a GPU.
name: feedline

x-feedline: &feedline
  image: feedline:cpu
  restart: unless-stopped
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    FEEDLINE_KEY: ${FEEDLINE_KEY:?set it to the contents of the key file}
    FEEDLINE_LOG_FORMAT: json
    FEEDLINE_METRICS: 0.0.0.0:7412
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:7412/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 60s

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    BASE: ${BASE:-python:3.12-slim-bookworm}
    PACKAGES: ${PACKAGES:-}

x-pool: &pool
  <<: *feedline
  depends_on:
    dispatcher: {condition: service_healthy}
  stop_grace_period: 30s # Longer than --drain-timeout.
  volumes:
    # At the path that trainers know it by.
    - type: bind
      source: ${DATA:?set it to the absolute path of the datasets}
      target: ${DATA}
      read_only: true

services:
  dispatcher:
    <<: *feedline
    build: *build
    command: [serve, --bind, "tcp://0.0.0.0:7410", --workers, "0"]
    ports:
      - ${PUBLISH:-127.0.0.1}:7410:7410
      - 127.0.0.1:7412:7412

  pool:
    <<: *pool
    pull_policy: never # The dispatcher builds it.
    command: [worker, "tcp://dispatcher:7410", --bind, "tcp://0.0.0.0:7411"]

  gpu-pool:
    <<: *pool
    profiles: [gpu]
    image: feedline:cuda
    build:
      <<: *build
      target: cuda
    command: [worker, "tcp://dispatcher:7410", --bind, "tcp://0.0.0.0:7411", --device, "cuda:0"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
