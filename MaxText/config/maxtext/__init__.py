"""What MaxText's command lines take for granted: its paths, defaults, tokenizers and rule sets."""
