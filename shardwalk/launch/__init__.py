"""Runs a job's roles as processes: here, over ssh, or on Ray, Slurm or Kubernetes."""
