"""Compiling the step: its options, its memory, and the file that keeps it."""
