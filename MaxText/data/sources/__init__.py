"""From the keys that name data to lists of files."""
