"""The evidence that the planner is fitted to and measured against."""
