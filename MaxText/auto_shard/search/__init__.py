"""The search for the cheapest way to split every operation."""
