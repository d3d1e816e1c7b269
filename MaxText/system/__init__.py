"""The surroundings of a run: errors, the log, files, the hub, hardware and processes."""
