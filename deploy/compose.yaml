# Redis, workers and the dashboard on one machine. docs/operations.md shows how to write deploy/.env.
name: shardmill

x-shardmill: &shardmill
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  user: ${SHARDMILL_USER:?set it to the UID:GID that owns the data}
  volumes:
    - type: bind
      source: ${SHARDMILL_DATA:?set it to the folder of inputs and outputs}
      target: /data
    - /tmp
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: redis:7.4
    user: redis
    # The password goes in on standard input, because every user can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - --appendonly yes --maxmemory-policy noeviction <<END
        requirepass "$${REDISCLI_AUTH:?}"
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it to random letters and digits}
    volumes: ["redis:/data"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 1m

  worker:
    <<: *shardmill
    command: [worker, --grace=20]
    environment:
      SHARDMILL_REDIS: &redis redis://:${REDIS_PASSWORD:?}@redis:6379
      SHARDMILL_HEARTBEAT: /tmp/heartbeat
    stop_grace_period: 40s
    healthcheck:
      test: [CMD-SHELL, find "$$SHARDMILL_HEARTBEAT" -mmin -1 | grep -q .]
      interval: 15s

  dashboard:
    <<: *shardmill
    command: [dashboard, --host=0.0.0.0, --port=8765]
    environment:
      SHARDMILL_REDIS: *redis
      SHARDMILL_TOKEN: ${SHARDMILL_TOKEN:?set it to random letters and digits}
      SHARDMILL_ALLOW_HOSTS: dashboard
    ports: ["127.0.0.1:8765:8765"]
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8765/healthz')"]
      interval: 15s

volumes:
  redis:
