"""Seeded faults against a real cluster. Run it as `python -m chaos`."""
