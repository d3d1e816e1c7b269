"""Orbax checkpoints in MaxText's layout, saved from and restored onto any mesh."""
