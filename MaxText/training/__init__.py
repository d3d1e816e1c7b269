"""From a config to a compiled step, and the loop around it."""
