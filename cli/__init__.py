"""The command line: train, sample, eval and export."""
