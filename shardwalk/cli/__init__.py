"""The `shardwalk` command: its flags, and the work of each subcommand."""
