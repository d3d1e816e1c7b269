"""Hugging Face's config.json, and the keys that mean the same."""
