# Two replicas, on ports 8000 and 8001, that share one Redis and one vLLM. vLLM needs an NVIDIA GPU.
#   THINKROUTE_API_KEY=$(openssl rand -hex 24) docker compose -f deploy/compose.yaml up --build
name: thinkroute

x-replica: &replica
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    THINKROUTE_MODEL: &model ${THINKROUTE_MODEL:-HuggingFaceTB/SmolLM3-3B}
    # For several engines, list their URLs with spaces between them.
    THINKROUTE_UPSTREAM: http://vllm:8000/v1
    THINKROUTE_REDIS: redis://redis:6379/0
    THINKROUTE_API_KEY: ${THINKROUTE_API_KEY:?set it to the key that clients must send}
    # If it is set, it opens /v1/events and /v1/streams, which show everyone's output.
    THINKROUTE_ADMIN_KEY:
    THINKROUTE_GRACE: "30"
    HF_TOKEN: ${HF_TOKEN:-}
  # The grace period, and time for the last frames and the last writes to Redis.
  stop_grace_period: 45s
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  volumes: ["tokenizers:/cache"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis: {condition: service_healthy}
    vllm: {condition: service_healthy}

services:
  replica-1:
    <<: *replica
    ports: ["127.0.0.1:8000:8000"]

  replica-2:
    <<: *replica
    ports: ["127.0.0.1:8001:8000"]

  redis:
    image: redis:7-alpine
    # Stored responses live only here, so each write is on disk before it is acknowledged. When it is full,
    # Redis drops what has gone unused for longest. Live logs are always in use.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --save, "",
              --maxmemory, 2gb, --maxmemory-policy, volatile-lru]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  vllm:
    image: vllm/vllm-openai:${VLLM_VERSION:-v0.36.0}
    # It needs no reasoning or tool parser. Without the last flag, it reports no cached tokens.
    entrypoint: [vllm, serve]
    command: [*model, --port, "8000", --enable-prompt-tokens-details]
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    ipc: host
    restart: unless-stopped
    volumes: ["weights:/root/.cache/huggingface"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 20m

volumes:
  redis:
  tokenizers:
  weights:
