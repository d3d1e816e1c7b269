"""One file for each value of `decoder_block`, with its layer written out and a function `stacks(config, ctx)`."""
