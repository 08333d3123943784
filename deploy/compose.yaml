# A scheduler, two workers and the nightly job on one machine:
#   docker compose -f deploy/compose.yaml run --build --rm job
# JOBS names the folder that holds nightly.toml and its data.
name: dsemiboost

x-container: &container
  image: dsemiboost:0.2.0
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - ${JOBS:-../pipelines}:/jobs:ro
    - models:/models

services:
  scheduler:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [dask, scheduler, --port, "8786", --dashboard-address, ":8787"]
    restart: unless-stopped
    # Whoever reaches port 8786 can run code on the workers, so only the dashboard is published.
    ports: ["127.0.0.1:8787:8787"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8787/health')"]
      interval: 5s
      retries: 12

  worker:
    <<: *container
    command:
      [dask, worker, "tcp://scheduler:8786", --nthreads, "2", --memory-limit, 4GB, --no-dashboard]
    restart: unless-stopped
    depends_on:
      scheduler: {condition: service_healthy}
    deploy:
      replicas: 2

  job:
    <<: *container
    command:
      [dsemiboost, run, /jobs/nightly.toml, --out, /models/nightly, --scheduler, "tcp://scheduler:8786"]
    depends_on: [worker]

volumes:
  models:
