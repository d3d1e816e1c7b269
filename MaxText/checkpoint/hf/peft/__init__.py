"""LoRA's adapters to and from peft's files. config/hf/adapter.py reads their config."""
