"""Hugging Face's formats: repositories, config.json, tensor names and safetensors. Nothing here imports JAX."""
