"""From text files to global batches. Row i of a run depends only on the data, the seed and i."""
