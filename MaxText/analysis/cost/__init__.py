"""Estimates of one step: its work, memory, traffic and time."""
