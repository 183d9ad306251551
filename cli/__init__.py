"""The command line: train, sample and eval."""
