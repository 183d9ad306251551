"""A training run, from its config to its adapter and report."""
