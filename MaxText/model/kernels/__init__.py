"""Attention, grouped matmul, token exchange and cross-entropy backends, and the choice among them."""
