"""The frozen base under LoRA's adapters. Checkpoints leave it out, and record where it is and its fingerprint."""
