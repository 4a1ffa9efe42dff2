"""Runs a model's trainer as a worker of a job: leases, tables, warm starts and export."""
