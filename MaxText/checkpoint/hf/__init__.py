"""Weights to and from Hugging Face's layout, a piece at a time."""
