"""Estimates the memory, time and machines that a job needs."""
