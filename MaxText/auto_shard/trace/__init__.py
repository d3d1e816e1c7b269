"""What a function does: its operations, how they link dimensions, and what its arguments are for."""
