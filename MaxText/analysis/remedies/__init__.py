"""What to change: `memory` for a run that does not fit, `layout` for one that wastes, and `trial` to check either."""
