"""The models: their protocol, families, layers and kernels, and generation from them."""
