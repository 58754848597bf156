"""Holds the `tokengym` command, with one file for each subcommand."""
