"""The built-in steps, a family to a file."""
