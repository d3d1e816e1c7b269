"""The sharding report: its builder, and its views. Only the builder imports JAX."""
