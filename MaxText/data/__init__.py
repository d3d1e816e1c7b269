"""From files, or data from Python, to global batches. Row i of a run depends only on the data, the seed and i."""
