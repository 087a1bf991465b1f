x-service: &service
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  init: true
  environment: [OPSERVE_API_KEY]
  restart: unless-stopped
  # Longer than --drain-seconds.
  stop_grace_period: 40s

x-ray: &ray
  <<: *service
  profiles: [ray]
  build:
    context: .
    target: ray
  shm_size: 2g # Ray's object store
  entrypoint: [sh, -c]
  environment:
    - OPSERVE_API_KEY
    - RAY_AUTH_TOKEN_PATH=/var/lib/ray/token

services:
  # `docker compose exec opserve opserve key` prints the key that it makes at its first start.
  opserve:
    <<: *service
    build:
      context: .
      target: cpu
    ports:
      - "127.0.0.1:8000:8000"
    volumes:
      - state:/var/lib/opserve

  # A profile adds to the service above, so this one has a port and a volume of its own.
  opserve-gpu:
    <<: *service
    profiles: [gpu]
    build:
      context: .
      target: gpu
    ports:
      - "127.0.0.1:8001:8000"
    volumes:
      - gpu-state:/var/lib/opserve
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  # It generates the cluster's token at its first start. The other nodes read it from the volume.
  ray-head:
    <<: *ray
    command:
      - |
        set -e
        if [ ! -s "$$RAY_AUTH_TOKEN_PATH" ]; then
          python3 -c "import secrets; print(secrets.token_hex(32))" > "$$RAY_AUTH_TOKEN_PATH"
        fi
        exec ray start --head --port 6379 --num-cpus 0 --include-dashboard false --block
    volumes:
      - ray-token:/var/lib/ray
    networks: [cluster]
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('ray-head', 6379))"]
      interval: 5s

  ray-worker:
    <<: *ray
    command: ["exec ray start --address ray-head:6379 --block"]
    volumes:
      - ray-token:/var/lib/ray:ro
    networks: [cluster]
    healthcheck: {disable: true}
    depends_on: &head
      ray-head:
        condition: service_healthy
    deploy:
      replicas: 2

  # Ray's driver needs a node of its own, which here computes nothing.
  opserve-ray:
    <<: *ray
    command:
      - ray start --address ray-head:6379 --num-cpus 0 && exec opserve serve --ray ray-head:6379
    networks: [default, cluster]
    depends_on: *head
    ports:
      - "127.0.0.1:8002:8000"
    volumes:
      - ray-state:/var/lib/opserve
      - ray-token:/var/lib/ray:ro

  # It runs as the service's user, who alone can read the key, and keeps its history in memory.
  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    user: "10001"
    depends_on:
      opserve:
        condition: service_healthy
    ports:
      - "127.0.0.1:9090:9090"
    tmpfs: ["/prometheus:uid=10001"]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - state:/var/lib/opserve:ro

networks:
  # Ray's traffic, including its token, is not encrypted.
  cluster:
    internal: true

volumes:
  state:
  gpu-state:
  ray-state:
  ray-token:
