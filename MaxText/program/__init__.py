"""From a config to a compiled step."""
