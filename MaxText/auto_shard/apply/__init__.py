"""Writes a solution into its jaxpr, so that XLA compiles the program that was planned."""
