"""The `feedline` command."""
