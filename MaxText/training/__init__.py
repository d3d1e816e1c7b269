"""The `train` command: where a run starts, its loop, its metrics and its end."""
