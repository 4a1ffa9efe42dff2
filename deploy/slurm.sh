#!/bin/bash
# An example from `shardwalk launch slurm --dry_run`, for 1B edges and 10M nodes.
#SBATCH --job-name=shop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=40376M
#SBATCH --signal=B:TERM@40
set -euo pipefail
files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT

printf %s 'etype2files:
  user2click2item: /data/clicks/
threads: 8
task_name: shop
model: metapath2vec
' >"$files/job.yaml"

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
list() { # COUNT FIRST_PORT ROLE
  for ((i = 0; i < $1; i++)); do
    echo "${hosts[i % ${#hosts[@]}]}:$(($2 + i / ${#hosts[@]})) $3"
  done
}
{
  list 2 8813 graph
  list 2 8900 ps
  printf '%s worker\n' "${hosts[@]}"
} >"$files/ip_list.txt"

/opt/shardwalk/bin/python -P -m shardwalk launch srun --workers 4 --memory 16384MiB --command 'shardwalk infer' --conf "$files/job.yaml" --ip_config "$files/ip_list.txt" &
trap 'kill -TERM $!' TERM
# A signal ends the first wait, and the second gives the job time to save.
wait $! || wait $!
