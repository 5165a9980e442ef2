# The coordinator's server. Put study.yaml beside this file. docs/containers.md has the steps.
name: fedrad-server

services:
  server:
    image: fedrad
    pull_policy: never
    command: server start /state /site/study.yaml --out /results/${RUN:-run}
    restart: on-failure  # it resumes after a crash, and ends with the study
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      FEDRAD_DASHBOARD_TOKEN:  # without it, nothing outside the container can open the page
    ports:
      - "8443:8443"
      - "127.0.0.1:8780:8780"
    volumes:
      - {type: bind, source: ./study.yaml, target: /site/study.yaml, read_only: true}
      - state:/state
      - results:/results

volumes:
  state:
  results:
