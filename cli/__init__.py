"""The `tokengym` command: one thin file for each subcommand."""
