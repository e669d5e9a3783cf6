# One server in plaintext, with Prometheus and Grafana, for one machine:
#   GRAFANA_PASSWORD=... docker compose --file docker/compose.yaml up --build
name: shardplan

x-locked-down: &locked-down
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  shardplan:
    <<: *locked-down
    image: shardplan
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [--drain_timeout=45s]
    stop_grace_period: 60s # Above --drain_timeout.
    read_only: true
    cpus: 2
    mem_limit: 2g
    ports: ["127.0.0.1:50051:50051"]

  prometheus:
    <<: *locked-down
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *locked-down
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    environment:
      # Grafana takes it only when it first fills its volume.
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/shardplan.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
  grafana:
