"""A fitted head in other runtimes."""
