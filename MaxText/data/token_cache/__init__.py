"""Tokenized files on disk, and the rows that are packed from them."""
