"""Text from a model: its cache, sampling and streaming."""
