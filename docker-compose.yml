# docs/deployment.md explains this file and its variables.
name: retinue

services:
  postgres:
    image: postgres:16.10
    restart: unless-stopped
    # Each of Temporal's four services has pools of its own, which together can pass the default of 100.
    command: [postgres, -c, max_connections=200]
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, temporal]
      interval: 3s
      retries: 40

  temporal-schema:
    image: temporalio/admin-tools:1.31.2
    entrypoint: [sh, /deploy/temporal-schema.sh]
    environment:
      SQL_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["./deploy:/deploy:ro"]
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.2
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: 5432
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_PASSWORD}
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /deploy/temporal-settings.yaml
    volumes: ["./deploy:/deploy:ro"]
    ports: ["127.0.0.1:7233:7233"]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 3s
      retries: 40
    depends_on:
      temporal-schema: {condition: service_completed_successfully}

  temporal-namespace:
    image: temporalio/admin-tools:1.31.2
    restart: on-failure:20
    entrypoint:
      - sh
      - -c
      - >-
        temporal operator namespace describe --namespace default ||
        temporal operator namespace create --namespace default --retention 30d
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    depends_on:
      temporal: {condition: service_healthy}

  temporal-ui:
    image: temporalio/ui:2.34.0
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports: ["127.0.0.1:8233:8080"]
    depends_on:
      temporal: {condition: service_healthy}

  clickhouse:
    image: clickhouse/clickhouse-server:26.3
    restart: unless-stopped
    environment:
      CLICKHOUSE_USER: retinue
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?set CLICKHOUSE_PASSWORD, in letters and digits}
      CLICKHOUSE_DEFAULT_ACCESS_MANAGEMENT: 1
    # File by file, since the image keeps files of its own in both folders.
    volumes:
      - clickhouse:/var/lib/clickhouse
      - ./deploy/clickhouse-logs.xml:/etc/clickhouse-server/config.d/retinue.xml:ro
      - ./deploy/clickhouse-profile.xml:/etc/clickhouse-server/users.d/retinue.xml:ro
    ports: ["127.0.0.1:8123:8123"]
    ulimits:
      nofile: 262144
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 3s
      retries: 40

  worker:
    build: .
    restart: unless-stopped
    init: true
    # A worker that is told to stop finishes its calls first, so that no write is left in doubt.
    stop_grace_period: 5m30s
    deploy:
      replicas: ${WORKERS:-2}
    env_file:
      - {path: worker.env, required: false}
    environment: &retinue
      TEMPORAL_ADDRESS: temporal:7233
      RETINUE_CONSOLE_URL: ${CONSOLE_URL:-http://127.0.0.1:8400}
      RETINUE_CONSOLE_KEY: ${CONSOLE_KEY:-}
      RETINUE_PAYLOAD_KEY: ${RETINUE_PAYLOAD_KEY:-}
      RETINUE_LEDGER_KEY: ${RETINUE_LEDGER_KEY:-}
      RETINUE_TEMPORAL_UI: http://127.0.0.1:8233
      RETINUE_CLICKHOUSE_URL: http://retinue:${CLICKHOUSE_PASSWORD}@clickhouse:8123
      RETINUE_MODEL: ${RETINUE_MODEL:-}
    volumes:
      - ${TEAM:-./retinue/examples/support}:/team:ro
      - downloads:/home/retinue/.cache
    depends_on: &services
      temporal-namespace: {condition: service_completed_successfully}
      clickhouse: {condition: service_healthy}

  console:
    build: .
    restart: unless-stopped
    init: true
    command: [serve, --host, 0.0.0.0]
    environment: *retinue
    ports: ["127.0.0.1:8400:8400"]
    depends_on: *services

volumes:
  postgres:
  clickhouse:
  downloads:
