"""Facts about chips, TPU topologies and this host. Nothing here imports JAX."""
