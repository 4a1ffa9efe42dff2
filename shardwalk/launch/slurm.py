"""`shardwalk launch slurm`: a batch script, and what that script runs in its allocation."""

import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwalk.cluster.ip_list import Role
from shardwalk.command import OVERRIDES_VARIABLE, Flags, log_path
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.launch import agent
from shardwalk.launch.hosts import OnHosts
from shardwalk.launch.resources import ResourceRequests
from shardwalk.launch.spec import LaunchSpec

# Slurm signals the script this long before the time limit, so the job can stop in order.
_WARNING_SECONDS = 40


@dataclass(frozen=True)
class SlurmScript:
    """A job as a batch script, for `machines` nodes that have the interpreter `python`."""

    job: LaunchSpec
    requests: ResourceRequests
    machines: int
    python: str

    @property
    def script(self) -> str:
        job, counts, requests = self.job, self.job.counts, self.requests
        each = {role: math.ceil(count / self.machines) for role, count in counts.items()}
        memory = requests.infer_memory + sum(each[role] * requests.memory[role] for role in each)
        threads = job.config.threads
        cores = f"--cpus-per-task={threads * each[Role.WORKER]}" if threads else "--exclusive"
        launch = [self.python, "-P", "-m", "shardwalk", "launch", "srun"]
        launch += ["--workers", str(counts[Role.WORKER])]
        launch += ["--memory", f"{requests.memory[Role.WORKER]}MiB"]
        launch += ["--command", job.command]
        text, hidden = job.remote_config()
        needs_urls = f': "${{{OVERRIDES_VARIABLE}:?set it to KEY=URL for each URL with ***}}"\n'
        return f"""\
#!/bin/bash
#SBATCH --job-name={re.sub(r"[^A-Za-z0-9_.-]", "_", job.config.task_name)}
#SBATCH --nodes={self.machines}
#SBATCH --ntasks-per-node=1
#SBATCH {cores}
#SBATCH --mem={memory}M
#SBATCH --signal=B:TERM@{_WARNING_SECONDS}
set -euo pipefail
{needs_urls if hidden else ""}files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT

printf %s {shlex.quote(text)} >"$files/job.yaml"

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
list() {{ # COUNT FIRST_PORT ROLE
  for ((i = 0; i < $1; i++)); do
    echo "${{hosts[i % ${{#hosts[@]}}]}}:$(($2 + i / ${{#hosts[@]}})) $3"
  done
}}
{{
  list {counts[Role.GRAPH]} {Role.GRAPH.port} graph
  list {counts[Role.PARAMETERS]} {Role.PARAMETERS.port} ps
  printf '%s worker\\n' "${{hosts[@]}}"
}} >"$files/ip_list.txt"

{shlex.join(launch)} --conf "$files/job.yaml" --ip_config "$files/ip_list.txt" &
trap 'kill -TERM $!' TERM
# A signal ends the first wait, and the second gives the job time to save.
wait $! || wait $!
"""

    def submit(self, options: Sequence[str]) -> int:
        """Submit the job, wait for it, and return its exit code. The job outlives this process."""
        output = log_path(self.job.config, "slurm")
        output.parent.mkdir(parents=True, exist_ok=True)
        log.info("Slurm writes the job's output to %s", output)
        pattern = str(output).replace("%", "%%")
        argv = ["sbatch", "--wait", f"--output={pattern}", *options]
        try:
            # sbatch passes its environment on to the job.
            environment = os.environ | self.job.remote_config()[1]
            script = self.script.encode()
            code = subprocess.run(argv, input=script, stdout=2, env=environment).returncode
        except FileNotFoundError:
            remedy = "Run this on a login node, or print the script with --dry_run."
            raise UserError("sbatch", "there is no such program", remedy) from None
        for line in output.read_text(errors="replace").splitlines()[-3:] if output.exists() else []:
            log.info("%s", line)
        return code


def plan_in_allocation(flags: Flags, config: Config, workers: int | None, memory: int) -> OnHosts:
    """Place the tasks on the allocation's nodes. `memory` is reserved for each worker."""
    # Some releases of srun do not inherit this from sbatch.
    cores = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "1")
    # Before Slurm 22.05, --overlap shares only cores. With --mem=0 a step reserves no memory.
    step = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--mem=0", f"--cpus-per-task={cores}"]

    def agent_argv(host: str) -> list[str]:
        return [*step, "--quiet", f"--nodelist={host}", sys.executable, *agent.ARGV]

    return OnHosts(flags, config, workers, agent_argv, str(Path.cwd()), worker_memory=memory)
