"""Holds rows, leases out work, and writes part files."""
