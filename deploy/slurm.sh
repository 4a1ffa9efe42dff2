#!/bin/bash
# An example from `shardwalk launch slurm --dry_run`, for 1B edges and 10M nodes.
#SBATCH --job-name=shop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=32764M
set -euo pipefail
files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT

printf %s 'model: metapath2vec
etype2files:
  user2click2item: /data/clicks/
task_name: shop
threads: 8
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

/opt/shardwalk/bin/python -P -m shardwalk launch srun --workers 4 --conf "$files/job.yaml" --ip_config "$files/ip_list.txt"
