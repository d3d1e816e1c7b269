"""Estimates of a step's traffic and time, and the search for the best plan."""
