"""What a plan puts on each device and why, what the compiler made of it, and what to change."""
