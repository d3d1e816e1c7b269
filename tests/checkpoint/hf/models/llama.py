"""Llama, which shows that the checks of every family hold for the plainest."""

MODELS = {"plain_llama": ("llama", {"num_hidden_layers": 1})}
