"""From a config to a RunSpec: devices, layout, the abstract model and kernels."""
