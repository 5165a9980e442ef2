# A server and three hospitals, on synthetic scans. Each hospital sees only its own data and state,
# and can reach only the server.
#   docker compose up
#   docker compose cp server:/results/run .    # the model and the report
#   docker compose down --volumes
name: fedrad-demo

x-locked-down: &locked-down
  image: fedrad-demo
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-hospital: &hospital
  <<: *locked-down
  depends_on: {setup: {condition: service_completed_successfully}}
  restart: on-failure
  environment:
    FEDRAD_ONCE: "1"      # a real site stays up for the next study
    OMP_NUM_THREADS: "1"  # these three share a machine

services:
  # Stands for the coordinator who sends the invitations, and for the hospitals' archives.
  setup:
    <<: *locked-down
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.14-slim-bookworm}
    pull_policy: build
    command: demo --out /demo --server-host server --rounds ${FEDRAD_ROUNDS:-10}
    network_mode: none
    healthcheck: {disable: true}
    volumes:
      - server:/demo/server
      - hospital-a:/demo/hospital-a
      - hospital-b:/demo/hospital-b
      - hospital-c:/demo/hospital-c

  server:
    <<: *locked-down
    depends_on: {setup: {condition: service_completed_successfully}}
    restart: on-failure
    command: server start /state /state/study.yaml --out /results/run
    environment:
      # The page is at http://127.0.0.1:8780/?token=only-for-the-demo
      FEDRAD_DASHBOARD_TOKEN: only-for-the-demo
    ports: ["127.0.0.1:8780:8780"]
    volumes: ["server:/state", "results:/results"]
    networks: [default, a, b, c]

  hospital-a:
    <<: *hospital
    volumes: ["hospital-a:/site:ro", "state-a:/state"]
    networks: [a]

  hospital-b:
    <<: *hospital
    volumes: ["hospital-b:/site:ro", "state-b:/state"]
    networks: [b]

  hospital-c:
    <<: *hospital
    volumes: ["hospital-c:/site:ro", "state-c:/state"]
    networks: [c]

networks:
  a: {internal: true}
  b: {internal: true}
  c: {internal: true}

volumes:
  server:
  results:
  hospital-a:
  hospital-b:
  hospital-c:
  state-a:
  state-b:
  state-c:
