"""Declares the config keys, and loads a config from YAML."""
