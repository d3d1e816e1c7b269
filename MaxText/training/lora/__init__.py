"""Loading, resuming and exporting under LoRA. model/lora.py has the adapters themselves."""
