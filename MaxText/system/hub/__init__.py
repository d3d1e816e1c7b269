"""The files of a Hugging Face model, in a folder or on the hub."""
