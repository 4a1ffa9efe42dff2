# DATA is a folder with job.yaml and its edge files, which user 10001 may write to.
#   export DATA=$PWD SHARDWALK_TOKEN=$(openssl rand -hex 32)
#   docker compose --file deploy/compose.yaml up --exit-code-from job
x-role: &role
  image: shardwalk
  init: true
  environment:
    SHARDWALK_TOKEN: ${SHARDWALK_TOKEN:?set it to a secret}
  volumes:
    - ${DATA:?set it to a folder}:/data
  configs:
    - source: ip_list
      target: /etc/ip_list.txt
  stop_grace_period: 30s

services:
  graph-0:
    <<: *role
    command: python -m graph_server --server_id 0 --conf job.yaml --ip_config /etc/ip_list.txt
    restart: on-failure:3
  graph-1:
    <<: *role
    command: python -m graph_server --server_id 1 --conf job.yaml --ip_config /etc/ip_list.txt
    restart: on-failure:3
  ps-0:
    <<: *role
    command: python -m param_server --server_id 0 --conf job.yaml --ip_config /etc/ip_list.txt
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
