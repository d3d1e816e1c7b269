"""What is done with trained weights: loading, decoding, evaluating and converting them."""
