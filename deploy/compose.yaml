# DATA is a folder with job.yaml and its edge files, which user 10001 may write to.
#   export DATA=$PWD SHARDWALK_TOKEN=$(openssl rand -hex 32)
#   docker compose --file deploy/compose.yaml run --rm job
#   docker compose --file deploy/compose.yaml down
# `run` starts the servers, lets them restart, and exits with the job's code.
x-role: &role
  image: shardwalk
  init: true
  environment:
    SHARDWALK_TOKEN: ${SHARDWALK_TOKEN:?set it to a secret}
    # These are passed on from your environment, if they are set there.
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:
    SHARDWALK_SET:
  volumes:
    - ${DATA:?set it to a folder}:/data
  configs:
    - source: ip_list
      target: /etc/ip_list.txt
  stop_grace_period: 30s

services:
  graph-0:
    <<: *role
    command: python -P -m graph_server --server_id 0 --conf job.yaml --ip_config /etc/ip_list.txt
    restart: on-failure:3
  graph-1:
    <<: *role
    command: python -P -m graph_server --server_id 1 --conf job.yaml --ip_config /etc/ip_list.txt
    restart: on-failure:3
  ps-0:
    <<: *role
    command: python -P -m param_server --server_id 0 --conf job.yaml --ip_config /etc/ip_list.txt
    restart: on-failure:3
  job:
    <<: *role
    command: shardwalk run --workers 2 --conf job.yaml --ip_config /etc/ip_list.txt
    depends_on: [graph-0, graph-1, ps-0]

configs:
  ip_list:
    content: |
      graph-0:8813
      graph-1:8813
      ps-0:8900 ps
