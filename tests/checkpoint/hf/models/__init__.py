"""A file for each family, with `MODELS = {name: (model_type, entries)}`. Its first is also trained on a mesh."""
