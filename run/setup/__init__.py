"""From a config to a run that is ready for its first update."""
