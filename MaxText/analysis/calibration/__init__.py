"""What a run measured beside what was predicted for it, and what the planner learns from that."""
