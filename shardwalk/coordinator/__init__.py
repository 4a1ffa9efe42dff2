"""Runs a job: leases its work to the workers, and saves its checkpoints."""
