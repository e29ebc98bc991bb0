"""The `codescout` command, one file a subcommand."""
