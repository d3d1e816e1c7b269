"""Short scripts that each run alone: `python examples/own_model.py`."""
