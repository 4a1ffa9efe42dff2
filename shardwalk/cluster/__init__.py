"""Describes a cluster: its list of addresses, its roles, and each process's rank."""
