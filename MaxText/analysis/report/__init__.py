"""The sharding report as plain records, and its views. Nothing here imports JAX."""
