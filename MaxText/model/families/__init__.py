"""One file for each family, with its layer written out."""
