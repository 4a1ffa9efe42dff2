"""`shardwalk launch slurm`: a batch script, and what that script runs in its allocation."""

import math
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwalk.cluster.ip_list import Role
from shardwalk.command import Flags, log_path
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.launch import agent
from shardwalk.launch.hosts import OnHosts
from shardwalk.launch.resources import ResourceRequests
from shardwalk.launch.spec import LaunchSpec


@dataclass(frozen=True)
class SlurmScript:
    job: LaunchSpec
    needs: ResourceRequests
    machines: int
    python: str

    @property
    def script(self) -> str:
        job, counts = self.job, self.job.counts
        each = {role: math.ceil(count / self.machines) for role, count in counts.items()}
        memory = self.needs.infer + sum(each[role] * self.needs.by_role[role] for role in each)
        threads = job.config.threads
        cores = f"--cpus-per-task={threads * each[Role.WORKER]}" if threads else "--exclusive"
        launch = [
            self.python,
            "-P",
            "-m",
            "shardwalk",
            "launch",
            "srun",
            "--workers",
            str(counts[Role.WORKER]),
        ]
        return f"""\
#!/bin/bash
#SBATCH --job-name={re.sub(r"[^A-Za-z0-9_.-]", "_", job.config.task_name)}
#SBATCH --nodes={self.machines}
#SBATCH --ntasks-per-node=1
#SBATCH {cores}
#SBATCH --mem={memory}M
set -euo pipefail
files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT

printf %s {shlex.quote(job.config_text())} >"$files/job.yaml"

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

{shlex.join(launch)} --conf "$files/job.yaml" --ip_config "$files/ip_list.txt"
"""

    def submit(self, options: Sequence[str]) -> int:
        """Waits for the job, and gives its exit code. The job outlives this process."""
        output = log_path(self.job.config, "slurm")
        output.parent.mkdir(parents=True, exist_ok=True)
        log.info("Slurm writes the job's output to %s", output)
        pattern = str(output).replace("%", "%%")
        argv = ["sbatch", "--wait", f"--output={pattern}", *options]
        try:
            code = subprocess.run(
                argv, input=self.script.encode(), stdout=2, check=False
            ).returncode
        except FileNotFoundError:
            remedy = "Run this on a login node, or print the script with --dry_run."
            raise UserError("sbatch", "there is no such program", remedy) from None
        for line in output.read_text(errors="replace").splitlines()[-3:] if output.exists() else []:
            log.info("%s", line)
        return code


def plan_in_allocation(flags: Flags, config: Config, workers: int | None, python: str) -> OnHosts:
    # Some releases of srun do not inherit this from sbatch.
    cores = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "1")
    step = ["srun", "--nodes=1", "--ntasks=1", "--overlap", "--quiet", f"--cpus-per-task={cores}"]

    def reach(host: str) -> list[str]:
        return [*step, f"--nodelist={host}", python, *agent.WORDS]

    return OnHosts.plan(flags, config, workers, reach, str(Path.cwd()), moved=[])
